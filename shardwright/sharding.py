"""Writing one file of one rank, block by block."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.floats import Array, from_float32, is_finite, numpy_dtype, to_float32
from shardwright.checkpoints.stored import View
from shardwright.models.shards import Shard, Slice
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.progress import Advance
from shardwright.quantization.scales import QuantizedCheckpoint


def write_part(
    path: Path,
    shards: Sequence[Shard],
    source: QuantizedCheckpoint,
    block_values: int,
    advance: Advance,
) -> None:
    def blocks(shard: Shard) -> Iterator[Array]:
        for piece in shard.slices:
            for block in _slice_blocks(shard, piece, source, block_values):
                yield block
                advance(block.nbytes)

    streams = [safetensors.Stream(s.name, s.dtype, s.shape, blocks(s)) for s in shards]
    safetensors.write(path, streams)


def _slice_blocks(
    shard: Shard, piece: Slice, source: QuantizedCheckpoint, size: int
) -> Iterator[Array]:
    tensor, columns = piece.tensor, piece.columns
    view = source.checkpoint.views[tensor.name]
    real = range(piece.rows.start, min(piece.rows.stop, view.shape[0]))
    if shard.name.endswith(".scale"):
        width = tensor.shape(source.checkpoint.spec)[1] // source.scheme.group_within(columns)
        yield from (
            source.scales(tensor, rows, columns)
            for rows in reading.row_blocks(real, width, size // 8)
        )
        return
    for rows in reading.row_blocks(real, len(columns), size):
        if source.scheme.applies_to(tensor):
            yield source.values(tensor, rows, columns)
        else:
            yield _cast(reading.read(view, rows, columns), view, shard.dtype)
    if padding := len(piece.rows) - len(real):
        yield np.zeros((padding, len(columns)), numpy_dtype(shard.dtype))


def _cast(block: Array, view: View, dtype: str) -> Array:
    if reading.require_finite(block, view).dtype == numpy_dtype(dtype):
        return block
    cast = from_float32(to_float32(block), dtype)
    if not is_finite(cast):
        raise ShardwrightError(f"{view.name} overflows {dtype}. Leave model.dtype at auto.")
    return cast
