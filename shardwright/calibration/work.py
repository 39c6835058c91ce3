"""A layer in the making: its weights turn, matrix by matrix, into those of the engine."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardwright.calibration.forward import Weights
from shardwright.calibration.solving import Rounded
from shardwright.checkpoints import safetensors
from shardwright.checkpoints.loading import as_array
from shardwright.formats.floats import Array
from shardwright.models.shards import Shard
from shardwright.models.tensors import Tensor as Canonical
from shardwright.quantization import rounding
from shardwright.quantization.quantized import Report, scale_name
from shardwright.quantization.scheme import Scheme


class Work:
    def __init__(self, shards: Sequence[Shard], weights: Weights, scheme: Scheme) -> None:
        self.weights, self._scheme = weights, scheme
        self._shards = {shard.name: shard for shard in shards}
        self._rounded: dict[str, Rounded] = {}
        quantized = (shard for shard in shards if scheme.applies_to(shard.slices[0].tensor))
        self.waiting = {shard.name.removesuffix(".weight") for shard in quantized}
        """The matrices that are to be rounded."""
        self.report: Report = {"relative_errors": {}, "remarks": {}}

    def settle(self, module: str, rounded: Rounded, remark: str | None = None) -> None:
        name = f"{module}.weight"
        before, after = self.weights[name], rounded.dequantized()
        self._rounded[name], self.weights[name] = rounded, after
        for tensor, rows in self._members(name):
            error = _size(after[rows] - before[rows]) / (_size(before[rows]) or 1)
            self.report["relative_errors"][tensor.name] = round(error, 6)
            if remark:
                self.report["remarks"][tensor.name] = remark

    def write(self, path: Path, dtype: str) -> None:
        streams = [
            safetensors.Stream(name, kind, block.shape, [block])
            for name, kind, block in self._blocks(dtype)
        ]
        safetensors.write(path, streams)

    def _blocks(self, dtype: str) -> Iterator[tuple[str, str, Array]]:
        for name, weight in self.weights.items():
            for tensor, rows in self._members(name):
                if weight.ndim == 1:
                    yield tensor.name, dtype, as_array(weight[rows].to(getattr(torch, dtype)))
                elif rounded := self._rounded.get(name):
                    packed = rounding.pack(as_array(rounded.values[rows]), self._scheme)
                    yield tensor.name, self._scheme.storage, packed
                    yield scale_name(tensor), dtype, as_array(rounded.scales[rows])

    def _members(self, name: str) -> Iterator[tuple[Canonical, slice]]:
        start = 0
        for piece in self._shards[name].slices:
            yield piece.tensor, slice(start, start + len(piece.rows))
            start += len(piece.rows)


def _size(matrix: Tensor) -> float:
    return float(torch.linalg.vector_norm(matrix))
