"""Round-to-nearest (RTN) on blocks of rows: their scales, and their quantized values.

A block is [rows, columns] and its scales are [rows, groups]. Every row is worked on alone, so how
a matrix is cut into blocks never changes a byte.
"""

import math

import numpy as np

from shardwright.formats.dequantize import scale_values
from shardwright.formats.floats import Array, from_float32, to_float32, to_fp4, to_fp8
from shardwright.formats.weights import WeightFormat

RANGE = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448), "fp4": (-6, 6)}

STEPS_TO_PEAK = {"int8": 127.5, "int4": 8.3, "fp8": 448.0, "fp4": 6.0}
"""A group's largest magnitude over its scale. In int4, clipping it a little buys finer steps."""

SMALLEST_E4M3 = 2.0**-9

_STEPS_TO_OTHER_PEAK = 7.7  # in int4, the most for the largest value of the other sign
_MOST_MXFP4_STEPS = 7  # a larger peak loses more by being clipped to 6 than by a doubled scale


def smallest_scale(dtype: str | None) -> float:
    return 2.0**-24 if dtype == "float16" else 1e-30


def find_peaks(block: Array, format: WeightFormat) -> Array:
    """[2, rows, groups]: the largest value of each sign. Any NaN or infinity is among them."""
    size = format.group_size or block.shape[1]
    # As signed integers the positive floats rank highest, and as unsigned ones the negative do.
    views = (block.view(f"{kind}{block.itemsize}") for kind in "iu")
    return np.stack([_group_maxima(bits, size).view(block.dtype) for bits in views])


def find_scales(peaks: Array, format: WeightFormat, global_scale: float = 1.0) -> Array:
    """int4 has one more value below zero than above, so a scale takes the sign that uses it."""
    high, low = to_float32(peaks)
    peak = np.where(high > -low, high, low)
    steps = _MOST_MXFP4_STEPS if format.scale_dtype == "e8m0" else STEPS_TO_PEAK[format.element]
    sizes = np.maximum(abs(peak) / steps, smallest_scale(format.scale_dtype))
    if format.element == "int4":
        other = np.minimum(abs(high), abs(low)) / _STEPS_TO_OTHER_PEAK
        sizes = np.copysign(np.maximum(sizes, other), -peak)
    return stored_scales(sizes, format, global_scale)


def find_global_scale(largest_scale: float) -> float:
    """It brings the scales into e4m3's range. As a power of two, it has an exact reciprocal."""
    return 2.0 ** math.ceil(math.log2(max(largest_scale, smallest_scale(None)) / RANGE["fp8"][1]))


def stored_scales(scales: Array, format: WeightFormat, global_scale: float = 1.0) -> Array:
    """float32 scales in the format's dtype: the nearest, or in e8m0 the next power of two up."""
    if format.scale_dtype == "e8m0":
        exponents: Array = (scales.view(np.uint32) + 0x7FFFFF) >> 23
        return exponents.astype(np.uint8)
    if format.scale_dtype == "e4m3":
        return to_fp8(np.clip(scales / np.float32(global_scale), SMALLEST_E4M3, RANGE["fp8"][1]))
    return from_float32(scales, format.scale_storage)


def quantize(
    block: Array, scales: Array, format: WeightFormat, global_scales: Array | None = None
) -> Array:
    """One byte for each weight: int8, or a float's bits. The float32 block is overwritten."""
    groups = block.reshape(*scales.shape, -1)
    groups *= (1 / scale_values(format, scales, global_scales))[..., None]
    np.clip(block, *RANGE[format.element], out=block)
    match format.element:
        case "fp8":
            return to_fp8(block)
        case "fp4":
            return to_fp4(block)
        case _:
            return np.rint(block, out=block).astype(np.int8)


def _group_maxima(bits: Array, size: int) -> Array:
    if bits.shape[1] % size:
        return np.maximum.reduceat(bits, np.arange(0, bits.shape[1], size), axis=1)
    while size in (2, 4, 8, 16, 32):  # numpy is slow along a short axis
        bits, size = np.maximum(bits[:, ::2], bits[:, 1::2]), size // 2
    maxima: Array = bits if size == 1 else bits.reshape(len(bits), -1, size).max(axis=2)
    return maxima
