"""The quantize stage under round-to-nearest: the scales of whole matrices, and their errors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.safetensors import Stream
from shardwright.formats.floats import Array, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.tensors import TensorSpec
from shardwright.quantization import rounding
from shardwright.quantization.quantized import (
    QuantizedCheckpoint,
    Report,
    global_scale_name,
    scale_name,
)
from shardwright.system.progress import Advance

_SAMPLED_ROWS = 16  # evenly spaced: the error of a matrix is estimated from these


def write_scales(
    path: Path,
    checkpoint: Checkpoint,
    matrices: Sequence[TensorSpec],
    scheme: Scheme,
    block_values: int,
    advance: Advance,
) -> Report:
    """Write the scales of one part. The checkpoint's views are floats."""
    (format,) = scheme.distinct_formats

    def peaks(tensor: TensorSpec, rows: range, format: WeightFormat) -> Iterator[Array]:
        view = checkpoint.views[tensor.name]
        for part in reading.row_blocks(rows, view.shape[1], block_values):
            block = reading.read(view, part)
            yield reading.require_finite(rounding.find_peaks(block, format), view)
            advance(block.size / (2 if format.has_global_scale else 1))  # which takes a pass

    def scales(tensor: TensorSpec) -> Iterator[Array]:
        if format.block_rows == 1:
            for block in peaks(tensor, range(tensor.shape[0]), format):
                yield rounding.find_scales(block, format, global_scale)
            return
        for member in map(tensor.expert_rows, range(tensor.experts or 1)):
            for rows in reading.row_blocks(member, 1, format.block_rows):
                own = (rounding.find_scales(one, format) for one in peaks(tensor, rows, format))
                largest = np.max([block.max(axis=0) for block in own], axis=0)
                yield np.tile(largest, (len(rows), 1))

    def shared_global_scale() -> float:
        """vLLM takes one for all the matrices that it fuses, so a part has only one."""
        by_row = replace(format, group_size=None)
        blocks = (block for t in matrices for block in peaks(t, range(t.shape[0]), by_row))
        peak = max(float(abs(to_float32(block)).max()) for block in blocks)
        return rounding.find_global_scale(peak / rounding.STEPS_TO_PEAK[format.element])

    global_scale, streams = shared_global_scale() if format.has_global_scale else 1.0, []
    for tensor in matrices:
        rows, columns = tensor.shape
        shape = (rows, format.num_groups(columns))
        streams.append(Stream(scale_name(tensor), format.scale_storage, shape, scales(tensor)))
        if format.has_global_scale:
            repeated = np.broadcast_to(np.float32(global_scale), rows)
            streams.append(Stream(global_scale_name(tensor), "float32", (rows,), [repeated]))
    safetensors.write(path, streams)
    written = QuantizedCheckpoint(checkpoint, scheme, path.parent)
    return {"relative_errors": {t.name: _relative_error(written, t) for t in matrices}}


def _relative_error(written: QuantizedCheckpoint, tensor: TensorSpec) -> float:
    lost = whole = 0.0
    for row in range(0, tensor.shape[0], math.ceil(tensor.shape[0] / _SAMPLED_ROWS)):
        exact = reading.weights(written.checkpoint.views[tensor.name], range(row, row + 1))
        kept = written.dequantized(tensor, range(row, row + 1))
        lost += float(np.square(kept - exact, dtype=np.float64).sum())
        whole += float(np.square(exact, dtype=np.float64).sum())
    return round(math.sqrt(lost / (whole or 1)), 6)
