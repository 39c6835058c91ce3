"""Plain rounding of blocks of rows: scales, values, and the way back.

A block is [rows, columns] and its scales are [rows, groups]. Every row is worked on alone, so how
a matrix is cut into blocks never changes a byte.
"""

import numpy as np

from shardwright.formats.floats import Array, from_float32, from_fp8, to_float32, to_fp8
from shardwright.quantization.scheme import Scheme

RANGE = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448)}

REACH = {"int8": 127.5, "int4": 8.3, "fp8": 448.0}
"""The steps from zero to a group's peak. In int4, clipping it a little pays for finer steps."""

_SHORT_REACH = 7.7  # the most for int4's peak of the other sign


def smallest_scale(dtype: str) -> float:
    return 2.0**-24 if dtype == "float16" else 1e-30


def find_peaks(block: Array, scheme: Scheme) -> Array:
    """[2, rows, groups]: the largest value of each sign. Any NaN or infinity is among them."""
    groups = block.reshape(len(block), scheme.groups(block.shape[1]), -1)
    # As signed integers the positive floats rank highest, and as unsigned ones the negative do.
    views = (groups.view(f"{kind}{block.itemsize}") for kind in "iu")
    return np.stack([bits.max(axis=2).view(block.dtype) for bits in views])


def find_scales(peaks: Array, scheme: Scheme, dtype: str) -> Array:
    """int4 has one more value below zero than above, so a scale takes the sign that uses it."""
    high, low = to_float32(peaks)
    peak = np.where(high > -low, high, low)
    sizes = np.maximum(abs(peak) / REACH[scheme.format], smallest_scale(dtype))
    if scheme.format == "int4":
        other = np.minimum(abs(high), abs(low)) / _SHORT_REACH
        sizes = np.copysign(np.maximum(sizes, other), -peak)
    return from_float32(sizes, dtype)


def quantize(block: Array, scales: Array, scheme: Scheme) -> Array:
    """int8 values, or the bits of float8 ones. The float32 block is overwritten."""
    groups = block.reshape(*scales.shape, -1)
    groups *= (1 / to_float32(scales))[..., None]
    np.clip(block, *RANGE[scheme.format], out=block)
    return to_fp8(block) if scheme.format == "fp8" else np.rint(block, out=block).astype(np.int8)


def dequantize(values: Array, scales: Array, zeros: Array | None = None) -> Array:
    floats = from_fp8(values) if values.dtype == np.uint8 else values.astype(np.float32)
    groups = floats.reshape(*scales.shape, -1)
    if zeros is not None:
        groups -= to_float32(zeros)[..., None]
    groups *= to_float32(scales)[..., None]
    return groups.reshape(values.shape)


def pack(values: Array, scheme: Scheme) -> Array:
    """As they are stored. int4 has two to a byte as q + 8, the even column in the low half."""
    if scheme.format != "int4":
        return values
    pairs: Array = np.add(values, 8, order="C").view(np.uint16)
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)
