"""The model after the quantize stage, for any parallel layout.

The stage keeps a file for each part, with only what the source lacks: `NAME.scale` for a matrix,
and `NAME` itself for values that round-to-nearest would not give and for vectors that have changed.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import Packing, Stored, View
from shardwright.formats.dequantize import dequantize
from shardwright.formats.floats import Array, from_float32, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.shards import part_file
from shardwright.models.tensors import TensorSpec
from shardwright.quantization import rounding

Report = dict[str, dict[str, Any]]
"""What the stage found in one part: by kind of figure, and then by matrix."""


def scale_name(tensor: TensorSpec) -> str:
    return f"{tensor.name}.scale"


class QuantizedCheckpoint:
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
        self.checkpoint, self.scheme = checkpoint, scheme
        self._header = cache(lambda part: _header(folder / part_file(part)))
        self.view = cache(self._view)

    def _view(self, tensor: TensorSpec) -> View:
        """With scales, it holds either the quantized values or the floats that round to them."""
        written, view = self._header(tensor.part), self.checkpoint.views[tensor.name]
        if stored := written.get(tensor.name):
            format = self.scheme.format_of(tensor)
            if format and format.values_per_item > 1:
                stored = replace(stored, packing=Packing(bits=format.bits, axis=1))
            view = View(tensor.name, (stored,))
        if scales := written.get(name := scale_name(tensor)):
            view = replace(view, scales=View(name, (scales,)))
        return view

    def values(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        """One byte for each weight: int8, or the bits of fp8."""
        view = self.view(tensor)
        block = reading.read(view, rows, columns)
        if block.itemsize == 1:  # it is quantized already
            return block
        scales = self.scales(tensor, rows, columns)
        return rounding.quantize(to_float32(block), scales, self._format(tensor))

    def scales(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        """In the format's dtype, and repeated where the slice cuts a group."""
        return self._by_group(tensor, self.view(tensor).scales, rows, columns)

    def zeros(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        return self._by_group(tensor, self.view(tensor).zeros, rows, columns)

    def dequantized(self, tensor: TensorSpec, rows: range) -> Array:
        format, block = self._format(tensor), (tensor, rows, range(tensor.shape[1]))
        zeros = self.zeros(*block) if format.zero_point else None
        return dequantize(format.unpacked, self.values(*block), self.scales(*block), zeros)

    def _format(self, tensor: TensorSpec) -> WeightFormat:
        return self.scheme.formats[tensor.stored_name]

    def _by_group(
        self, tensor: TensorSpec, view: View | None, rows: range, columns: range
    ) -> Array:
        format = self._format(tensor)
        assert view
        assert format.scale_dtype
        block = reading.read(view, rows)
        if format.group_size:
            starts = np.arange(columns.start, columns.stop, format.group_within(columns))
            block = block[:, starts // format.group_size]
        if view.dtype == format.scale_dtype:
            return block
        return from_float32(to_float32(block), format.scale_dtype)


def _header(path: Path) -> dict[str, Stored]:
    return safetensors.read_header(path) if path.exists() else {}
