"""Round-to-nearest (RTN) on blocks of rows: their scales, and their quantized values.

A block is [rows, columns] and its scales are [rows, groups]. Every row is worked on alone, so how
a matrix is cut into blocks never changes a byte.
"""

import numpy as np

from shardwright.formats.floats import Array, from_float32, to_float32, to_fp8
from shardwright.formats.weights import WeightFormat

RANGE = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448)}

STEPS_TO_PEAK = {"int8": 127.5, "int4": 8.3, "fp8": 448.0}
"""A group's largest magnitude over its scale. In int4, clipping it a little buys finer steps."""

_STEPS_TO_OTHER_PEAK = 7.7  # in int4, the most for the largest value of the other sign


def smallest_scale(dtype: str | None) -> float:
    return 2.0**-24 if dtype == "float16" else 1e-30


def find_peaks(block: Array, format: WeightFormat) -> Array:
    """[2, rows, groups]: the largest value of each sign. Any NaN or infinity is among them."""
    groups = block.reshape(len(block), format.num_groups(block.shape[1]), -1)
    # As signed integers the positive floats rank highest, and as unsigned ones the negative do.
    views = (groups.view(f"{kind}{block.itemsize}") for kind in "iu")
    return np.stack([bits.max(axis=2).view(block.dtype) for bits in views])


def find_scales(peaks: Array, format: WeightFormat) -> Array:
    """int4 has one more value below zero than above, so a scale takes the sign that uses it."""
    assert format.scale_dtype
    high, low = to_float32(peaks)
    peak = np.where(high > -low, high, low)
    sizes = np.maximum(
        abs(peak) / STEPS_TO_PEAK[format.element], smallest_scale(format.scale_dtype)
    )
    if format.element == "int4":
        other = np.minimum(abs(high), abs(low)) / _STEPS_TO_OTHER_PEAK
        sizes = np.copysign(np.maximum(sizes, other), -peak)
    return from_float32(sizes, format.scale_dtype)


def quantize(block: Array, scales: Array, format: WeightFormat) -> Array:
    """One byte for each weight: int8, or the bits of fp8. The float32 block is overwritten."""
    groups = block.reshape(*scales.shape, -1)
    groups *= (1 / to_float32(scales))[..., None]
    np.clip(block, *RANGE[format.element], out=block)
    return to_fp8(block) if format.element == "fp8" else np.rint(block, out=block).astype(np.int8)
