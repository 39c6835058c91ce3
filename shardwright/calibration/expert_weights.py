"""A layer's quantized experts. They come one at a time, and wait on disk for the layer's file."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from shardwright.calibration.layer_weights import stored_blocks
from shardwright.calibration.solving import Quantized
from shardwright.checkpoints.safetensors import Stream
from shardwright.formats.floats import Array
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard
from shardwright.quantization.quantized import Report

_COPIED_BYTES = 4 << 20


class QuantizedExperts(ExitStack):
    def __init__(self, shards: Sequence[Shard], scheme: Scheme, folder: Path) -> None:
        super().__init__()
        self._tensors = {
            shard.name.removesuffix(".weight"): [piece.tensor for piece in shard.slices]
            for shard in shards
            if shard.slices[0].tensor.experts
        }
        self.formats = {
            module: format
            for module, tensors in self._tensors.items()
            if (format := scheme.format_of(tensors[0]))
        }
        """Of the modules to quantize."""
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._streams: dict[str, Stream] = {}
        self._lost: dict[str, float] = defaultdict(float)
        self._whole: dict[str, float] = defaultdict(float)
        self._remarks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))

    def settle(
        self, module: str, expert: int, before: Tensor, quantized: Quantized, remark: str | None
    ) -> Tensor:
        """Fix one expert's matrix, and return it dequantized. Experts must come in order."""
        after, format = quantized.dequantized(), self.formats[module]
        for number, tensor in enumerate(self._tensors[module]):
            count = tensor.member_shape[0]
            rows = slice(number * count, (number + 1) * count)
            for name, dtype, block in stored_blocks(tensor, format, quantized, rows):
                if name not in self._files:
                    file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                    self._files[name] = self.enter_context(file)
                    shape = (tensor.experts * len(block), *block.shape[1:])
                    self._streams[name] = Stream(name, dtype, shape, _contents(file))
                self._files[name].write(block.tobytes())
            self._lost[tensor.name] += float((after[rows] - before[rows]).square_().sum())
            self._whole[tensor.name] += float(before[rows].square().sum())
            if remark:
                self._remarks[tensor.name][remark].append(expert)
        return after

    def streams(self) -> list[Stream]:
        return list(self._streams.values())

    def report(self) -> Report:
        errors = {
            name: round(math.sqrt(lost / (self._whole[name] or 1)), 6)
            for name, lost in self._lost.items()
        }
        remarks = {
            name: "; ".join(f"experts {experts}: {remark}" for remark, experts in own.items())
            for name, own in self._remarks.items()
        }
        return {"relative_errors": errors, "remarks": remarks}


def _contents(file: IO[bytes]) -> Iterator[Array]:
    file.seek(0)
    while data := file.read(_COPIED_BYTES):
        yield np.frombuffer(data, np.uint8)
