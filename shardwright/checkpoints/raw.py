"""Reading blocks of a view as they are stored. Nothing is mapped: a block is all the memory."""

import math
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardwright.checkpoints.stored import Stored, View
from shardwright.formats.floats import Array, is_finite, numpy_dtype
from shardwright.system.errors import ShardwrightError

_WORTH_A_SEEK = 8192  # bytes: shorter gaps between rows are cheaper to read than to skip
_MOST_GAP_BYTES = 1 << 20  # in memory at a time


def row_blocks(rows: range, width: int, values: int) -> Iterator[range]:
    step = max(1, values // width)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def width_of(view: View) -> int:
    return (*view.shape, 1)[1]


def stored_rows(view: View, rows: range) -> Array:
    """For each of these rows of the view, its number in the stored tensor."""
    numbers = np.arange(rows.start, rows.stop)
    if view.rows is None:
        return numbers
    indices = np.unravel_index(numbers, view.rows.shape)
    picked: Array = view.rows.start + np.dot(view.rows.strides, indices)
    return picked


def require_finite(block: Array, view: View) -> Array:
    if not is_finite(block):
        raise ShardwrightError(f"{view.name} holds NaN or infinity. The checkpoint is damaged.")
    return block


def read_raw(view: View, rows: range, columns: range | None = None) -> Array:
    """[rows, columns]. Integers that share an int32 come as int8. Pairs in a byte stay so."""
    if columns is None:
        columns = range(width_of(view))
    if view.rows is None:
        return _read_joined(view, rows, columns)
    numbers, blocks = stored_rows(view, rows), []
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 2) + 1):
        first = int(run.min())
        block = _read_joined(view, range(first, int(run.max()) + 1), columns)
        blocks.append(block if np.all(np.diff(run) == 1) else block[run - first])
    return join(blocks, axis=0)


def _read_joined(view: View, rows: range, columns: range) -> Array:
    wanted, blocks, edges = [rows, columns], [], view.edges
    along = wanted[view.axis]
    for index in range(bisect_right(edges, along.start) - 1, bisect_left(edges, along.stop)):
        piece, start, stop = view.pieces[index], edges[index], edges[index + 1]
        wanted[view.axis] = range(max(along.start, start) - start, min(along.stop, stop) - start)
        if wanted[view.axis]:
            blocks.append(_read_piece(piece, *wanted))
    return join(blocks, view.axis)


def _read_piece(stored: Stored, rows: range, columns: range) -> Array:
    if stored.repeat:
        numbers = np.arange(rows.start, rows.stop) // stored.repeat.times
        first = int(numbers[0])
        return _read_stored(stored, range(first, int(numbers[-1]) + 1), columns)[numbers - first]
    if stored.holds_pairs:
        return _read_stored(stored, rows, range(columns.start // 2, columns.stop // 2))
    return (_read_packed if stored.packing else _read_stored)(stored, rows, columns)


def _read_packed(stored: Stored, rows: range, columns: range) -> Array:
    """Signed values, as int8."""
    packing, wanted = stored.packing, [rows, columns]
    assert packing
    count = stored.extent[packing.axis] // stored.shape[packing.axis]
    along = wanted[packing.axis]
    wanted[packing.axis] = range(along.start // count, math.ceil(along.stop / count))
    words = _read_stored(replace(stored, packing=None), *wanted)
    if packing.less_one:
        ones = 0x11111111 if packing.bits == 4 else 0x01010101
        words = words.view(np.uint32) + np.uint32(ones)
    values = words.view(np.uint8).reshape(*words.shape, -1)
    if packing.bits == 4:
        spread = values.astype(np.uint16)
        spread |= spread << 4
        values = spread.view(np.uint8)
    if packing.interleaved:
        values = values.reshape(*words.shape, 2, -1).swapaxes(2, 3).reshape(values.shape)
    values = values & np.uint8((1 << packing.bits) - 1)
    values -= np.uint8(1 << packing.bits - 1)
    signed, start = values.view(np.int8), along.start % count
    if packing.axis == 1:
        return signed.reshape(len(rows), -1)[:, start : start + len(along)]
    return signed.swapaxes(1, 2).reshape(-1, len(columns))[start : start + len(along)]


def _read_stored(stored: Stored, rows: range, columns: range) -> Array:
    row_stride, column_stride = (*stored.strides, 1)[:2]
    if column_stride > row_stride and len(stored.shape) == 2:
        return np.ascontiguousarray(_read_stored(stored.transposed(), columns, rows).T)
    dtype = numpy_dtype(stored.dtype)
    size = dtype.itemsize
    start = stored.offset + (rows.start * row_stride + columns.start * column_stride) * size
    pitch, used = row_stride * size, ((len(columns) - 1) * column_stride + 1) * size
    if 0 < pitch - used < _WORTH_A_SEEK and len(rows) > (most := _MOST_GAP_BYTES // (pitch - used)):
        return join([_read_stored(stored, part, columns) for part in row_blocks(rows, 1, most)], 0)
    with stored.file.open("rb", buffering=0) as file:
        if pitch - used < _WORTH_A_SEEK:
            data = np.empty((len(rows) - 1) * pitch + used, np.uint8)
            count = os.preadv(file.fileno(), [data.data], start)
        else:
            data = np.empty((len(rows), used), np.uint8)
            lines = (data[n].data for n in range(len(rows)))
            count = sum(
                os.preadv(file.fileno(), [line], start + n * pitch) for n, line in enumerate(lines)
            )
            pitch = used
    if count < data.size:
        raise ShardwrightError(f"{stored.file} is shorter than its header says.")
    shape, strides = (len(rows), len(columns)), (pitch, column_stride * size)
    return np.ascontiguousarray(np.ndarray(shape, dtype, data, strides=strides))


def join(blocks: list[Array], axis: int) -> Array:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)
