"""Plain rounding's share of the quantize stage: the scales of whole matrices, and their errors."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shardwright.checkpoints import reading, safetensors
from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import Array, to_float32
from shardwright.models.tensors import Tensor
from shardwright.quantization import rounding
from shardwright.quantization.quantized import Report, scale_name
from shardwright.quantization.scheme import Scheme
from shardwright.system.progress import Advance

_SAMPLED_ROWS = 16  # evenly spaced: the error of a matrix is estimated from these


def write_scales(
    path: Path,
    checkpoint: Checkpoint,
    matrices: Sequence[Tensor],
    scheme: Scheme,
    block_values: int,
    advance: Advance,
) -> Report:
    """Write the scales of one part."""
    dtype = checkpoint.spec.dtype

    def blocks(view: View) -> Iterator[Array]:
        for rows in reading.row_blocks(range(view.shape[0]), view.shape[1], block_values):
            block = reading.read(view, rows)
            peaks = reading.require_finite(rounding.find_peaks(block, scheme), view)
            yield rounding.find_scales(peaks, scheme, dtype)
            advance(block.size)

    streams = []
    for tensor in matrices:
        view = checkpoint.views[tensor.name]
        shape = (view.shape[0], scheme.groups(view.shape[1]))
        streams.append(safetensors.Stream(scale_name(tensor), dtype, shape, blocks(view)))
    safetensors.write(path, streams)
    errors = {t.name: _relative_error(checkpoint.views[t.name], scheme, dtype) for t in matrices}
    return {"relative_errors": errors}


def _relative_error(view: View, scheme: Scheme, dtype: str) -> float:
    rows = range(0, view.shape[0], math.ceil(view.shape[0] / _SAMPLED_ROWS))
    lost = whole = 0.0
    for row in rows:
        exact = to_float32(reading.read(view, range(row, row + 1)))
        scales = rounding.find_scales(rounding.find_peaks(exact, scheme), scheme, dtype)
        kept = rounding.dequantize(rounding.quantize(exact.copy(), scales, scheme), scales)
        lost += float(np.square(kept - exact, dtype=np.float64).sum())
        whole += float(np.square(exact, dtype=np.float64).sum())
    return round(math.sqrt(lost / (whole or 1)), 6)
