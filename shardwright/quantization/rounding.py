"""Symmetric rounding of blocks of rows: scales, stored values, and the way back.

A block is float32 [rows, columns] and its scales are [rows, groups]. Every row is worked on
alone, so how a matrix is cut into blocks never changes a byte.
"""

import numpy as np

from shardwright.checkpoints.floats import Array, from_float32, from_fp8, to_float32, to_fp8
from shardwright.quantization.scheme import Scheme

_RANGE = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448)}
_REACH = {"int8": 127.5, "int4": 7.5, "fp8": 448.0}
_SMALLEST_SCALE = {"float16": 2.0**-24}


def find_scales(block: Array, scheme: Scheme, dtype: str) -> Array:
    """The scales of a block, which may be in any float dtype, rounded to `dtype`."""
    bits = block.view(f"u{block.itemsize}")
    # Without their sign bit, floats order as the integers with the same bits do.
    magnitudes = bits & bits.dtype.type(np.iinfo(bits.dtype).max >> 1)
    edges = np.arange(0, block.shape[1], scheme.group_size or block.shape[1])
    peaks = to_float32(np.maximum.reduceat(magnitudes, edges, axis=1).view(block.dtype))
    scales = np.maximum(peaks / _REACH[scheme.method], _SMALLEST_SCALE.get(dtype, 1e-30))
    return from_float32(scales, dtype)


def quantize(block: Array, scales: Array, scheme: Scheme) -> Array:
    """The values as they are stored. The block is overwritten."""
    groups = block.reshape(*scales.shape, -1)
    groups *= (1 / to_float32(scales))[..., None]
    np.clip(block, *_RANGE[scheme.method], out=block)
    if scheme.method == "fp8":
        return to_fp8(block)
    values = np.rint(block, out=block).astype(np.int8)
    return _pack_nibbles(values) if scheme.method == "int4" else values


def dequantize(stored: Array, scales: Array, scheme: Scheme) -> Array:
    if scheme.method == "fp8":
        values = from_fp8(stored)
    elif scheme.method == "int4":
        values = np.stack([stored & 15, stored >> 4], axis=-1).astype(np.float32) - 8
    else:
        values = stored.astype(np.float32)
    groups: Array = values.reshape(*scales.shape, -1) * to_float32(scales)[..., None]
    return groups.reshape(len(stored), -1)


def _pack_nibbles(values: Array) -> Array:
    """Two values to a byte as q + 8, the even column in the low half."""
    values += 8
    pairs = values.view(np.uint16)
    pairs |= pairs >> 4
    return pairs.astype(np.uint8)
