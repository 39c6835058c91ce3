"""Writing one file of one rank, block by block."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import Array, from_float32, is_finite, numpy_dtype, to_float32
from shardwright.models.shards import Shard, Slice
from shardwright.quantization import rounding
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance


def write_part(
    path: Path,
    shards: Sequence[Shard],
    source: QuantizedCheckpoint,
    block_values: int,
    advance: Advance,
) -> None:
    streams = [stream(shard, source, block_values, advance) for shard in shards]
    safetensors.write(path, streams)


def stream(
    shard: Shard, source: QuantizedCheckpoint, block_values: int, advance: Advance
) -> safetensors.Stream:
    def blocks() -> Iterator[Array]:
        for piece in shard.slices:
            for block in _slice_blocks(shard, piece, source, block_values):
                yield block
                advance(block.nbytes)

    return safetensors.Stream(shard.name, shard.dtype, shard.shape, blocks())


def _slice_blocks(
    shard: Shard, piece: Slice, source: QuantizedCheckpoint, size: int
) -> Iterator[Array]:
    tensor, columns, scheme = piece.tensor, piece.columns, source.scheme
    view, kind = source.view(tensor), shard.name.rpartition(".")[2]
    real = range(piece.rows.start, min(piece.rows.stop, view.shape[0]))
    if kind in ("scale", "zero"):
        read = source.scales if kind == "scale" else source.zeros
        width = view.shape[1] // scheme.group_within(columns)
        yield from (
            read(tensor, rows, columns) for rows in reading.row_blocks(real, width, size // 8)
        )
    elif scheme.applies_to(tensor):
        # Integers take less room than floats, and GPTQ's and AWQ's are stored column by column.
        size *= 4 if view.pieces[0].packing else 1
        for rows in reading.row_blocks(real, len(columns), size):
            yield rounding.pack(source.values(tensor, rows, columns), scheme)
    else:
        for rows in reading.row_blocks(real, len(columns), size):
            yield cast(reading.read(view, rows, columns), view, shard.dtype)
    if padding := len(piece.rows) - len(real):
        yield np.zeros((padding, *shard.shape[1:]), numpy_dtype(shard.dtype))


def cast(block: Array, view: View, dtype: str) -> Array:
    if reading.require_finite(block, view).dtype == numpy_dtype(dtype):
        return block
    narrowed = from_float32(to_float32(block), dtype)
    if not is_finite(narrowed):
        raise ShardwrightError(f"{view.name} overflows {dtype}. Leave model.dtype at auto.")
    return narrowed
