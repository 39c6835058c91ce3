"""The model after the quantize stage, for any parallel layout.

The stage keeps a file for each part, with only what the source lacks: `NAME.scale` and any
`NAME.global_scale` for a matrix, and `NAME` itself for values that round-to-nearest would not give
and for vectors that have changed.
"""

from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from shardwright.checkpoints import packed, reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import Packing, Stored, View
from shardwright.formats.dequantize import dequantize, pack
from shardwright.formats.floats import Array, from_float32, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.shards import part_file
from shardwright.models.tensors import TensorSpec
from shardwright.quantization import rounding
from shardwright.quantization.act_order import SortedColumns

Report = dict[str, dict[str, Any]]
"""What the stage found in one part: by kind of figure, and then by matrix."""


def scale_name(tensor: TensorSpec) -> str:
    return f"{tensor.name}.scale"


def global_scale_name(tensor: TensorSpec) -> str:
    return f"{tensor.name}.global_scale"


class QuantizedCheckpoint:
    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, folder: Path) -> None:
        self.checkpoint, self.scheme = checkpoint, scheme
        self._header = cache(lambda part: _header(folder / part_file(part)))
        self.view = lru_cache(64)(self._view)
        self._sorted = lru_cache(64)(lambda t, columns: SortedColumns.of(self.view(t), columns))

    def _view(self, tensor: TensorSpec) -> View:
        """With scales, it holds either the quantized values or the floats that round to them."""
        written, view = self._header(tensor.part), self.checkpoint.views[tensor.name]
        format = self.scheme.format_of(tensor)
        if stored := written.get(tensor.name):
            if format and format.values_per_item > 1:
                stored = replace(stored, packing=Packing(bits=format.bits, axis=1))
            view = View(tensor.name, (stored,))
        if (scales := written.get(scale_name(tensor))) is None:
            return view
        global_scales = written.get(global_scale_name(tensor))
        return replace(
            view.as_floats("float32") if view.scales else view,  # a source that is converted
            format=format,
            scales=View(view.name, (scales,)),
            global_scales=View(view.name, (global_scales,)) if global_scales else None,
        )

    def values(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        """Packed, as a rank with these columns holds them. So it is with the three below."""
        view, format = self.view(tensor), self._format(tensor)
        if format.act_order:
            zeros = to_float32(self.zeros(tensor, rows, columns)) if format.zero_point else None
            block = reading.read(view, rows, columns)
            return pack(format, self._sorted(tensor, columns).values(block, zeros))
        if not view.is_float:
            return packed.values(view, rows, columns)
        by_row = self.global_scales(tensor, rows, columns) if format.has_global_scale else None
        block, scales = reading.read(view, rows, columns), self.scales(tensor, rows, columns)
        return pack(format, rounding.quantize(to_float32(block), scales, format, by_row))

    def scales(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        return self._by_group(tensor, self.view(tensor).scales, rows, columns)

    def zeros(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        return self._by_group(tensor, self.view(tensor).zeros, rows, columns)

    def global_scales(self, tensor: TensorSpec, rows: range, columns: range) -> Array:
        return packed.global_scales(self.view(tensor), rows)

    def input_order(self, tensor: TensorSpec, columns: range) -> Array:
        return self._sorted(tensor, columns).order

    def dequantized(self, tensor: TensorSpec, rows: range) -> Array:
        """The engine's weights in float32, with the columns in the source's order."""
        if not (view := self.view(tensor)).is_float:
            return reading.weights(view, rows)
        format, block = self._format(tensor), (tensor, rows, range(tensor.shape[1]))
        by_row = self.global_scales(*block) if format.has_global_scale else None
        return dequantize(format, self.values(*block), self.scales(*block), global_scale=by_row)

    def _format(self, tensor: TensorSpec) -> WeightFormat:
        return self.scheme.formats[tensor.stored_name]

    def _by_group(
        self, tensor: TensorSpec, part: View | None, rows: range, columns: range
    ) -> Array:
        format = self._format(tensor)
        assert part
        if format.act_order:
            whole = packed.by_group(part, format, rows, range(tensor.shape[1]))
            block = whole[:, self._sorted(tensor, columns).groups]
        else:
            block = packed.by_group(part, format, rows, columns)
        if part.dtype == format.scale_storage:
            return block
        return from_float32(to_float32(block), format.scale_storage)


def _header(path: Path) -> dict[str, Stored]:
    return safetensors.read_header(path) if path.exists() else {}
