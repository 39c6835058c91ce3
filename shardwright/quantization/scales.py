"""The quantize stage under round-to-nearest: the scales of whole matrices, and their errors."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import View
from shardwright.formats.dequantize import dequantize
from shardwright.formats.floats import Array, to_float32
from shardwright.formats.weights import WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.tensors import TensorSpec
from shardwright.quantization import rounding
from shardwright.quantization.quantized import Report, scale_name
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
    """Write the scales of one part."""

    def blocks(view: View, format: WeightFormat) -> Iterator[Array]:
        for rows in reading.row_blocks(range(view.shape[0]), view.shape[1], block_values):
            block = reading.read(view, rows)
            peaks = reading.require_finite(rounding.find_peaks(block, format), view)
            yield rounding.find_scales(peaks, format)
            advance(block.size)

    chosen = [(t, checkpoint.views[t.name], scheme.formats[t.stored_name]) for t in matrices]
    streams = []
    for tensor, view, format in chosen:
        assert format.scale_dtype
        shape = (view.shape[0], format.num_groups(view.shape[1]))
        scales = blocks(view, format)
        streams.append(safetensors.Stream(scale_name(tensor), format.scale_dtype, shape, scales))
    safetensors.write(path, streams)
    errors = {tensor.name: _relative_error(view, format) for tensor, view, format in chosen}
    return {"relative_errors": errors}


def _relative_error(view: View, format: WeightFormat) -> float:
    rows = range(0, view.shape[0], math.ceil(view.shape[0] / _SAMPLED_ROWS))
    lost = whole = 0.0
    for row in rows:
        exact = to_float32(reading.read(view, range(row, row + 1)))
        scales = rounding.find_scales(rounding.find_peaks(exact, format), format)
        kept = dequantize(format.unpacked, rounding.quantize(exact.copy(), scales, format), scales)
        lost += float(np.square(kept - exact, dtype=np.float64).sum())
        whole += float(np.square(exact, dtype=np.float64).sum())
    return round(math.sqrt(lost / (whole or 1)), 6)
