"""Adding a LoRA update to a block of weights: W + scale * B A (Hu et al., 2021), and DoRA.

BLAS orders its sums by a block's shape, the thread count and the processor. So A and B are first
rounded to fixed point, at about float32's precision, where their product is exact in float64. A
merged weight is then the same in every block, on every rank and under every budget.
"""

import math
from collections.abc import Callable

import numpy as np

from shardwright.checkpoints.raw import join, read_raw, require_finite, row_blocks
from shardwright.checkpoints.stored import LowRank, View
from shardwright.formats.floats import Array, from_float32, numpy_dtype, to_float32

_TILE_VALUES = 1 << 17  # their temporaries stay in a core's cache
_STRIP = 128  # columns of one BLAS call, which is so small that it starts no threads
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
    bits = (53 - math.ceil(math.log2(rank))) // 2
    b = _fixed_point(_floats(update.b, rows) * np.float32(update.scale), bits, axis=1)
    out = block if block.dtype == numpy_dtype(dtype) else np.empty(block.shape, numpy_dtype(dtype))
    height = max(16, min(2048 // rank, 128))
    width = _TILE_VALUES // height // _STRIP * _STRIP
    for left in range(0, len(columns), width):
        own = columns[left : left + width]
        a = _fixed_point(_floats(update.a, range(rank), own), bits, axis=0)
        strip = math.gcd(len(own), _STRIP)
        for top in range(0, len(rows), height):
            tile = slice(top, top + height), slice(left, left + width)
            product = np.empty(block[tile].shape)
            np.matmul(b[tile[0]], _strips(a, strip), out=_strips(product, strip))
            total = to_float32(block[tile])
            total += product.astype(np.float32)
            out[tile] = from_float32(total, dtype)
    return out


def _strips(matrix: Array, columns: int) -> Array:
    """A view as [strips, rows, columns]."""
    return matrix.reshape(len(matrix), -1, columns).swapaxes(0, 1)


def _floats(view: View, rows: range, columns: range | None = None) -> Array:
    return to_float32(require_finite(read_raw(view, rows, columns), view))


def _fixed_point(values: Array, bits: int, axis: int) -> Array:
    """float64, rounded to so many bits below the largest magnitude along an axis."""
    _, exponents = np.frexp(abs(values).max(axis, keepdims=True))
    shift = np.ldexp(1.5, exponents + (52 - bits))  # adding it pushes the lower bits out
    rounded: Array = values + shift
    rounded -= shift
    return rounded
