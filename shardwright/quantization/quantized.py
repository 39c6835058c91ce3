"""The model after the quantize stage, for any parallel layout.

The stage keeps a file for each part, with only what the source lacks: `NAME.scale` for a matrix,
and `NAME` itself for values that plain rounding would not give and for vectors that have changed.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import Packing, View
from shardwright.formats.floats import Array, from_float32, to_float32
from shardwright.models.shards import part_file
from shardwright.models.tensors import Tensor
from shardwright.quantization import rounding
from shardwright.quantization.scheme import Scheme

Report = dict[str, dict[str, Any]]
"""What the stage found in one part: by kind of figure, and then by matrix."""


def scale_name(tensor: Tensor) -> str:
    return f"{tensor.name}.scale"


class QuantizedCheckpoint:
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
        self.checkpoint, self.scheme = checkpoint, scheme
        self._written = cache(lambda part: _views(folder / part_file(part)))

    def view(self, tensor: Tensor) -> View:
        """With scales, it holds either the quantized values or the floats that round to them."""
        written = self._written(tensor.part)
        view = written.get(tensor.name, self.checkpoint.views[tensor.name])
        return replace(view, scales=written.get(scale_name(tensor), view.scales))

    def values(self, tensor: Tensor, rows: range, columns: range) -> Array:
        """int8, or the bits of float8."""
        view = self.view(tensor)
        block = reading.read(view, rows, columns)
        if block.itemsize == 1:
            return block
        scales = self._by_group(view.scales, rows, columns)
        return rounding.quantize(to_float32(block), scales, self.scheme)

    def scales(self, tensor: Tensor, rows: range, columns: range) -> Array:
        """In the model's dtype, and repeated where the slice cuts a group."""
        return self._by_group(self.view(tensor).scales, rows, columns)

    def zeros(self, tensor: Tensor, rows: range, columns: range) -> Array:
        return self._by_group(self.view(tensor).zeros, rows, columns)

    def dequantized(self, tensor: Tensor, rows: range) -> Array:
        block = (tensor, rows, range(tensor.shape(self.checkpoint.spec)[1]))
        zeros = self.zeros(*block) if self.scheme.zero_points else None
        return rounding.dequantize(self.values(*block), self.scales(*block), zeros)

    def _by_group(self, view: View | None, rows: range, columns: range) -> Array:
        assert view
        block, dtype = reading.read(view, rows), self.checkpoint.spec.dtype
        if size := self.scheme.group_size:
            starts = np.arange(columns.start, columns.stop, self.scheme.group_within(columns))
            block = block[:, starts // size]
        return block if view.dtype == dtype else from_float32(to_float32(block), dtype)


def _views(path: Path) -> dict[str, View]:
    header = safetensors.read_header(path) if path.exists() else {}
    nibbles = Packing(bits=4, axis=1)
    return {
        name: View(name, (replace(stored, packing=nibbles if stored.dtype == "uint8" else None),))
        for name, stored in header.items()
    }
