"""Reading blocks of a view, whether its values are stored or computed."""

import numpy as np

from shardwright.checkpoints import merging, packed
from shardwright.checkpoints.raw import (
    join,
    read_raw,
    require_finite,
    row_blocks,
    stored_rows,
    width_of,
)
from shardwright.checkpoints.stored import Computed, View
from shardwright.formats.floats import Array, from_float32, to_float32

__all__ = ["equal", "read", "require_finite", "row_blocks", "stored_rows", "weights", "width_of"]


def read(view: View, rows: range, columns: range | None = None) -> Array:
    """A block as [rows, columns], in the view's dtype. A vector counts as one column."""
    whole = range(width_of(view))
    columns = whole if columns is None else columns
    if view.norm_head:
        block = to_float32(_read(view, rows, whole))
        lengths = np.sqrt(np.square(block, dtype=np.float64).sum(axis=1, keepdims=True))
        unit: Array = block / np.maximum(lengths, 1e-12).astype(np.float32)
        return unit[:, columns.start : columns.stop]
    return _read(view, rows, columns)


def weights(view: View, rows: range) -> Array:
    """Whole rows in float32, dequantized if they are stored with scales."""
    if view.scales:
        return packed.dequantized(view, rows, range(view.shape[1]))
    return to_float32(require_finite(read(view, rows), view))


def equal(first: View, second: View) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(to_float32(read(first, rows)), to_float32(read(second, rows)))
        for rows in row_blocks(range(first.shape[0]), width_of(first), 1 << 18)
    )


def _read(view: View, rows: range, columns: range) -> Array:
    if not view.computed:
        return read_raw(view, rows, columns)
    each, blocks = view.computed[0].base.shape[0], []
    for start in range(rows.start // each * each, rows.stop, each):
        own = range(max(rows.start - start, 0), min(rows.stop - start, each))
        blocks.append(_compute(view.computed[start // each], own, columns))
    return join(blocks, axis=0)


def _compute(member: Computed, rows: range, columns: range) -> Array:
    def base(rows: range, columns: range) -> Array:
        if member.base.scales:
            return packed.dequantized(member.base, rows, columns)
        return require_finite(read_raw(member.base, rows, columns), member.base)

    if member.update:
        return merging.merged(base, member.update, rows, columns, member.dtype)
    block = base(rows, columns)
    return from_float32(block if block.dtype == np.float32 else to_float32(block), member.dtype)
