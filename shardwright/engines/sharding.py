"""Writing one file of one rank, block by block."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import Array, from_float32, is_finite, numpy_dtype, to_float32
from shardwright.models.shards import Shard
from shardwright.models.tensors import Slice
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
        if shard.holds == "input_order":  # the slices share it
            yield source.input_order(shard.slices[0].tensor, shard.slices[0].columns)
            return
        for piece in shard.slices:
            for run in piece.runs():
                for block in _run_blocks(shard, piece, run, source, block_values):
                    yield block
                    advance(block.nbytes)

    return safetensors.Stream(shard.name, shard.dtype, shard.shape, blocks())


def _run_blocks(
    shard: Shard, piece: Slice, run: range, source: QuantizedCheckpoint, size: int
) -> Iterator[Array]:
    tensor, columns, view = piece.tensor, piece.columns, source.view(piece.tensor)
    real = range(run.start, min(run.stop, view.shape[0]))  # the rest is padding
    if shard.holds != "values":
        read = {"scale": source.scales, "zero": source.zeros, "global_scale": source.global_scales}
        width = max(1, view.shape[1] // (shard.format.group_size or len(columns)))
        for rows in reading.row_blocks(real, width, size // 8):
            yield read[shard.holds](tensor, rows, columns)
    elif shard.format.is_quantized:
        if not view.is_float:  # nothing is computed, and GPTQ and AWQ store column by column
            size *= 4
        for rows in reading.row_blocks(real, len(columns), size):
            yield source.values(tensor, rows, columns)
    else:
        for rows in reading.row_blocks(real, len(columns), size):
            yield cast(reading.read(view, rows, columns), view, shard.dtype)
    if padding := len(run) - len(real):
        yield np.zeros((padding, *shard.shape[1:]), numpy_dtype(shard.dtype))


def cast(block: Array, view: View, dtype: str) -> Array:
    if reading.require_finite(block, view).dtype == numpy_dtype(dtype):
        return block
    narrowed = from_float32(to_float32(block), dtype)
    if not is_finite(narrowed):
        raise ShardwrightError(f"{view.name} overflows {dtype}. Leave model.dtype at auto.")
    return narrowed
