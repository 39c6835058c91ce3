"""Reading blocks of a quantized matrix: its values and scales in an engine's form, or as floats."""

import numpy as np

from shardwright.checkpoints.raw import read_raw, require_finite
from shardwright.checkpoints.stored import View
from shardwright.formats.dequantize import dequantize, pack
from shardwright.formats.floats import Array, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.system.errors import ShardwrightError


def values(view: View, rows: range, columns: range) -> Array:
    """Packed as an engine holds them."""
    assert view.format
    block = read_raw(view, rows, columns)
    if view.format.element == "fp8":
        _refuse_nan(block, "e4m3", view)
    return block if view.pieces[0].holds_pairs else pack(view.format, block)


def by_group(part: View, format: WeightFormat, rows: range, columns: range) -> Array:
    """Scales or zero points in their stored dtype, repeated where the columns cut a group."""
    block = read_raw(part, rows)
    if format.group_size:
        size, first = format.group_within(columns), columns.start // format.group_size
        if size == format.group_size:
            block = block[:, first : first + len(columns) // size]
        else:
            block = block[:, np.arange(columns.start, columns.stop, size) // format.group_size]
    if format.element == "fp4":
        _refuse_nan(block, str(format.scale_dtype), part)
    elif block.dtype != np.int8:
        require_finite(block, part)
    return block


def global_scales(view: View, rows: range) -> Array:
    """float32 [rows], to multiply by."""
    assert view.global_scales
    block = to_float32(require_finite(read_raw(view.global_scales, rows), view))[:, 0]
    with np.errstate(divide="ignore", over="ignore"):
        return require_finite(1 / block if view.global_scales.reciprocal else block, view)


def group_index(view: View) -> Array:
    """The group of each column, for a matrix in activation order."""
    assert view.group_index
    return read_raw(view.group_index, range(view.shape[1]))[:, 0]


def dequantized(view: View, rows: range, columns: range) -> Array:
    """In float32."""
    format, width = view.format, view.shape[1]
    assert format
    assert view.scales
    # Whole groups are read, which are also whole bytes.
    unit = width if view.group_index else format.group_size or format.values_per_item
    wide = range(columns.start // unit * unit, min(-(-columns.stop // unit) * unit, width))

    def parameters(part: View) -> Array:
        block = by_group(part, format, rows, wide)
        return block[:, group_index(view)] if view.group_index else block

    block = dequantize(
        format,
        values(view, rows, wide),
        parameters(view.scales),
        parameters(view.zeros) if view.zeros else None,
        global_scales(view, rows) if view.global_scales else None,
    )
    return block[:, columns.start - wide.start : columns.stop - wide.start]


def _refuse_nan(codes: Array, kind: str, view: View) -> None:
    """NaN has all its bits set, apart from e4m3's sign."""
    if codes.max() == 0xFF or (kind == "e4m3" and codes.view(np.int8).max() == 0x7F):
        raise ShardwrightError(f"{view.name} holds NaN. The checkpoint is damaged.")
