"""Writing one file of an exported checkpoint, block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.safetensors import Stream
from shardwright.checkpoints.stored import View
from shardwright.engines import sharding
from shardwright.exporting.layout import ExportedTensor
from shardwright.formats.dequantize import pack
from shardwright.formats.floats import Array, to_float32
from shardwright.formats.weights import WeightFormat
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
        if entry.origin.depthwise:
            channels, taps = ours[0].shape
            streams.append(replace(ours[0], shape=(channels, 1, taps)))
        elif entry.origin.transposed and len(ours[0].shape) == 2:
            view = source.view(entry.shards[0].slices[0].tensor)
            streams.append(_as_stored(ours[0], view, block_values, advance))
        else:
            streams += _compressed(ours, entry.shards[0].format) if len(ours) > 1 else ours
    safetensors.write(path, streams)
    return [stream.name for stream in streams]


def _as_stored(ours: Stream, view: View, block_values: int, advance: Advance) -> Stream:
    """A float matrix that its family stores as [inputs, outputs] is copied that way."""
    stored = View(view.name, tuple(piece.transposed() for piece in view.pieces))

    def blocks() -> Iterator[Array]:
        for rows in reading.row_blocks(range(stored.shape[0]), stored.shape[1], block_values):
            yield (block := sharding.cast(reading.read(stored, rows), stored, ours.dtype))
            advance(block.nbytes)

    return replace(ours, shape=stored.shape, blocks=blocks())


def _compressed(ours: list[Stream], format: WeightFormat) -> list[Stream]:
    values, scales, *zeros = ours
    name, (rows, width) = values.name, values.shape
    streams = [replace(scales, name=f"{name}_scale")]
    if format.activations:
        return [*streams, values]
    words = (_offset_binary(block, format) for block in values.blocks)
    shape = np.array([rows, width * format.values_per_item], np.int64)
    streams.append(Stream(f"{name}_packed", "int32", (rows, width // 4), words))
    streams.append(Stream(f"{name}_shape", "int64", (2,), [shape]))
    for zero in zeros:
        size = (rows // (32 // format.bits), zero.shape[1])
        streams.append(Stream(f"{name}_zero_point", "int32", size, _zero_words(zero, format)))
    return streams


def _offset_binary(packed: Array, format: WeightFormat) -> Array:
    """compressed-tensors adds half the range to each value, as our int4 already does."""
    return packed.view(np.uint8) ^ 0x80 if format.element == "int8" else packed


def _zero_words(zeros: Stream, format: WeightFormat) -> Iterator[Array]:
    """They are packed along the rows."""
    by_group = np.concatenate([to_float32(block).astype(np.int8) for block in zeros.blocks]).T
    yield _offset_binary(pack(format, np.ascontiguousarray(by_group)), format).view(np.int32).T
