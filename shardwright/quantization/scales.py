"""The quantize stage's artifact: the scales of each whole matrix, for any parallel layout."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.floats import Array, to_float32
from shardwright.checkpoints.stored import View
from shardwright.models.shards import part_file
from shardwright.models.tensors import Tensor
from shardwright.pipelines.system.progress import Advance
from shardwright.quantization import rounding
from shardwright.quantization.scheme import Scheme

_SAMPLED_ROWS = 16  # evenly spaced: the error of a matrix is estimated from these


def write_scales(
    path: Path,
    checkpoint: Checkpoint,
    matrices: Sequence[Tensor],
    scheme: Scheme,
    block_values: int,
    advance: Advance,
) -> dict[str, float]:
    """Write the scales of one part. Returns each matrix's relative error."""
    dtype = checkpoint.spec.dtype

    def blocks(tensor: Tensor) -> Iterator[Array]:
        view = checkpoint.views[tensor.name]
        for rows in reading.row_blocks(range(view.shape[0]), view.shape[1], block_values):
            block = reading.require_finite(reading.read(view, rows), view)
            yield rounding.find_scales(block, scheme, dtype)
            advance(block.size)

    streams = []
    for tensor in matrices:
        rows, columns = tensor.shape(checkpoint.spec)
        shape = (rows, columns // (scheme.group_size or columns))
        streams.append(safetensors.Stream(tensor.name, dtype, shape, blocks(tensor)))
    safetensors.write(path, streams)
    return {t.name: _relative_error(checkpoint.views[t.name], scheme, dtype) for t in matrices}


def _relative_error(view: View, scheme: Scheme, dtype: str) -> float:
    lost = whole = 0.0
    for row in range(0, view.shape[0], math.ceil(view.shape[0] / _SAMPLED_ROWS)):
        exact = to_float32(reading.read(view, range(row, row + 1)))
        scales = rounding.find_scales(exact, scheme, dtype)
        kept = rounding.dequantize(rounding.quantize(exact.copy(), scales, scheme), scales, scheme)
        lost += float(np.square(kept - exact, dtype=np.float64).sum())
        whole += float(np.square(exact, dtype=np.float64).sum())
    return round(math.sqrt(lost / (whole or 1)), 6)


class QuantizedCheckpoint:
    """A checkpoint with its scales. The values are rounded as they are read."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
        self.checkpoint, self.scheme, self._folder = checkpoint, scheme, folder
        self._scales: dict[str, View] = {}

    def scales(self, tensor: Tensor, rows: range, columns: range) -> Array:
        """The scales of a slice, repeated where the slice cuts a group."""
        if tensor.name not in self._scales:
            header = safetensors.read_header(self._folder / part_file(tensor.part))
            self._scales |= {name: View(name, (stored,)) for name, stored in header.items()}
        scales = reading.read(self._scales[tensor.name], rows)
        if self.scheme.group_size is None:
            return scales
        starts = np.arange(columns.start, columns.stop, self.scheme.group_within(columns))
        return scales[:, starts // self.scheme.group_size]

    def values(self, tensor: Tensor, rows: range, columns: range) -> Array:
        block = to_float32(reading.read(self.checkpoint.views[tensor.name], rows, columns))
        return rounding.quantize(block, self.scales(tensor, rows, columns), self.scheme)

    def dequantized(self, tensor: Tensor, rows: range) -> Array:
        columns = range(tensor.shape(self.checkpoint.spec)[1])
        stored, scales = self.values(tensor, rows, columns), self.scales(tensor, rows, columns)
        return rounding.dequantize(stored, scales, self.scheme)
