"""Adding a LoRA update to a block of weights: W + scale * B A (Hu et al., 2021), and DoRA.

BLAS may order its sums by a product's shape and by its threads. So B A is always made of the same
small products, on a grid that starts at the matrix's corner, each too small for a second thread. A
merged weight is then the same in every block, on every rank and under every budget.
"""

from collections.abc import Callable

import numpy as np

from shardwright.checkpoints.raw import join, read_raw, require_finite, row_blocks
from shardwright.checkpoints.stored import LowRank, View
from shardwright.formats.floats import Array, from_float32, numpy_dtype, to_float32

_CELL_ROWS, _MOST_CELL_COLUMNS = 16, 256
_ONE_THREAD_FLOPS = 1 << 18  # multiply-adds, up to which OpenBLAS starts no threads
_TILE_ROWS, _TILE_COLUMNS = 32, 4096  # a tile's temporaries stay in a core's cache
_WHOLE_ROW_VALUES = 1 << 19


def merged(
    base: Callable[[range, range], Array], update: LowRank, rows: range, columns: range, dtype: str
) -> Array:
    """In `dtype`. `base` reads floats by rows and columns."""
    if update.a is None:
        added = _floats(update.b, rows) * np.float32(update.scale)
        return from_float32(to_float32(base(rows, columns)) + added, dtype)
    if update.lengths is None:
        return _add_product(base(rows, columns), update, rows, columns, dtype)
    # DoRA (Liu et al., 2024) sets the length of each whole row.
    whole, blocks = range(update.a.shape[1]), []
    for part in row_blocks(rows, len(whole), _WHOLE_ROW_VALUES):
        block = _add_product(base(part, whole), update, part, whole, "float32")
        lengths = np.sqrt([np.square(row, dtype=np.float64).sum() for row in block])[:, None]
        factors = _floats(update.lengths, part) / np.maximum(lengths, 1e-30)
        own = block[:, columns.start : columns.stop] * factors.astype(np.float32)
        blocks.append(from_float32(own, dtype))
    return join(blocks, axis=0)


def _add_product(block: Array, update: LowRank, rows: range, columns: range, dtype: str) -> Array:
    """The block may be overwritten."""
    assert update.a
    rank = update.a.shape[0]
    cell_columns = _MOST_CELL_COLUMNS
    while _CELL_ROWS * cell_columns * rank > _ONE_THREAD_FLOPS and cell_columns > 1:
        cell_columns //= 2
    out = block if block.dtype == numpy_dtype(dtype) else np.empty(block.shape, numpy_dtype(dtype))
    grid_rows, grid_columns = _on_grid(rows, _CELL_ROWS), _on_grid(columns, cell_columns)
    b = _padded(update.b, grid_rows, range(rank)) * np.float32(update.scale)
    for tile_columns in row_blocks(grid_columns, 1, _TILE_COLUMNS):
        a = _padded(update.a, range(rank), tile_columns)
        in_block_x, in_tile_x = _overlap(columns, tile_columns)
        for tile_rows in row_blocks(grid_rows, 1, _TILE_ROWS):
            in_block_y, in_tile_y = _overlap(rows, tile_rows)
            product = _product(b[_overlap(grid_rows, tile_rows)[0]], a, cell_columns)
            total = to_float32(block[in_block_y, in_block_x])
            total += product[in_tile_y, in_tile_x]
            out[in_block_y, in_block_x] = from_float32(total, dtype)
    return out


def _product(b: Array, a: Array, cell_columns: int) -> Array:
    """b @ a, cell by cell."""
    product = np.empty((len(b), a.shape[1]), np.float32)
    cells = product.reshape(-1, _CELL_ROWS, a.shape[1] // cell_columns, cell_columns)
    strips = a.reshape(len(a), -1, cell_columns).swapaxes(0, 1)
    np.matmul(b.reshape(-1, 1, _CELL_ROWS, len(a)), strips, out=cells.swapaxes(1, 2))
    return product


def _on_grid(span: range, step: int) -> range:
    return range(span.start // step * step, -(-span.stop // step) * step)


def _overlap(first: range, second: range) -> tuple[slice, slice]:
    """What two spans share, as a slice of each."""
    start, stop = max(first.start, second.start), min(first.stop, second.stop)
    return slice(start - first.start, stop - first.start), slice(
        start - second.start, stop - second.start
    )


def _padded(view: View, rows: range, columns: range) -> Array:
    """With zeros past the view's edges."""
    height, width = view.shape
    block = _floats(view, rows[: height - rows.start], columns[: width - columns.start])
    if block.shape == (len(rows), len(columns)):
        return block
    return np.pad(block, [(0, len(rows) - len(block)), (0, len(columns) - block.shape[1])])


def _floats(view: View, rows: range, columns: range | None = None) -> Array:
    block = require_finite(read_raw(view, rows, columns), view)
    return block if block.dtype == np.float32 else to_float32(block)
