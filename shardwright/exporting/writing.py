"""Writing one file of an exported checkpoint, block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.safetensors import Stream
from shardwright.engines import sharding
from shardwright.exporting import compressed_tensors, mxfp4
from shardwright.exporting.layout import ExportedTensor, is_rearranged, published_rows
from shardwright.formats.floats import Array, numpy_dtype
from shardwright.models.tensors import Slice
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.system.progress import Advance


def write_part(
    path: Path,
    entries: Sequence[ExportedTensor],
    source: QuantizedCheckpoint,
    block_values: int,
    advance: Advance,
) -> list[str]:
    """Returns the names of its tensors."""
    streams = []
    for entry in entries:
        ours = [sharding.stream(shard, source, block_values, advance) for shard in entry.shards]
        if entry.origins[0].depthwise:
            channels, taps = ours[0].shape
            streams.append(replace(ours[0], shape=(channels, 1, taps)))
        elif entry.origins[0].stacked and entry.shards[0].format.is_quantized:
            places = list(map(published_rows, entry.shards[0].slices, entry.origins))
            streams += mxfp4.streams(entry.shards[0], places, source, block_values, advance)
        elif is_rearranged(entry.origins[0]):
            streams.append(_rearranged(entry, source, block_values, advance))
        elif format := source.scheme.format_of(entry.shards[0].slices[0].tensor):
            streams += compressed_tensors.streams(ours, format)
        else:
            streams += ours
    safetensors.write(path, streams)
    return [stream.name for stream in streams]


def _rearranged(
    entry: ExportedTensor, source: QuantizedCheckpoint, block_values: int, advance: Advance
) -> Stream:
    """A float tensor that its family stores as [inputs, outputs], or with an axis of experts."""
    (shard,), origin = entry.shards, entry.origins[0]
    experts, columns = shard.slices[0].experts, shard.slices[0].columns
    places = list(map(published_rows, shard.slices, entry.origins))
    outputs = sum(map(len, places))

    def read(piece: Slice, rows: range, columns: range) -> Array:
        view = source.view(piece.tensor)
        block = sharding.cast(reading.read(view, rows, columns), view, shard.dtype)
        advance(block.nbytes)
        return block

    def by_inputs(expert: int) -> Iterator[Array]:
        for inputs in reading.row_blocks(columns, outputs, block_values):
            block = np.empty((len(inputs), outputs), numpy_dtype(shard.dtype))
            for piece, own in zip(shard.slices, places, strict=True):
                block[:, own] = read(piece, piece.tensor.expert_rows(expert), inputs).T
            yield block

    def by_outputs(expert: int) -> Iterator[Array]:
        assert np.array_equal(np.concatenate(places), np.arange(outputs))
        for piece in shard.slices:
            own = piece.tensor.expert_rows(expert)
            for rows in reading.row_blocks(own, len(columns), block_values):
                yield read(piece, rows, columns)

    shape = (outputs, *shard.shape[1:])
    if origin.transposed:
        shape = shape[::-1]
    if origin.stacked:
        shape = (len(experts), *shape)
    blocks = chain.from_iterable(map(by_inputs if origin.transposed else by_outputs, experts))
    return Stream(shard.name, shard.dtype, shape, blocks)
