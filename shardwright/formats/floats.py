"""Float formats in numpy, where bfloat16 is held as its bits in a uint16.

ml_dtypes would add 0.7 s to the start of every stage, and its casts go value by value.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_INFINITY_BITS = {"float32": 0x7F800000, "float16": 0x7C00, "uint16": 0x7F80}
_HALF_OVERFLOW_BITS = 0x47800000  # 65,536, which rounds to infinity
_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), _FP4.repeat(16)], axis=1).view(np.uint64).ravel()


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype({"bfloat16": "uint16", "float8_e4m3fn": "uint8"}.get(dtype, dtype))


def to_float32(block: Array) -> Array:
    """A float32 copy of finite values."""
    if block.dtype in (np.float32, np.int8):
        return block.astype(np.float32)
    if block.dtype == np.uint16:
        widened: Array = np.left_shift(block, 16, dtype=np.uint32)
        return widened.view(np.float32)
    # numpy converts halves one by one. Moving the bits and then the exponent is vectorised.
    bits: Array = np.left_shift(block.view(np.int16), 13, dtype=np.int32)
    bits &= ~0x70000000
    values = bits.view(np.float32)
    values *= np.float32(2.0**112)
    return values


def from_float32(values: Array, dtype: str) -> Array:
    """Round to the nearest value of `dtype`, ties to even."""
    if dtype == "float32":
        return values.astype(dtype, copy=False)
    bits = values.view(np.uint32)
    if dtype == "float16":  # numpy would convert them one by one
        sizes = bits & 0x7FFFFFFF
        np.minimum(sizes, _HALF_OVERFLOW_BITS, out=sizes)
        halves = _round_sizes(sizes, np.uint16, mantissa_bits=10, min_exponent=-14)
        halves |= np.signbit(values) * np.uint16(0x8000)
        return halves.view(np.float16)
    rounded: Array = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(np.uint16)


def is_finite(block: Array) -> bool:
    """An infinity or NaN has the largest bit pattern of its sign."""
    infinity, sign = _INFINITY_BITS[block.dtype.name], 1 << (8 * block.itemsize - 1)
    signed, unsigned = block.view(f"i{block.itemsize}"), block.view(f"u{block.itemsize}")
    return bool(signed.max() < infinity and unsigned.max() < sign + infinity)


def to_fp8(block: Array) -> Array:
    """The bits of the nearest e4m3, ties to even, for magnitudes to 448. Overwrites the block."""
    return _to_minifloat(block, sign=0x80, mantissa_bits=3, min_exponent=-6)


def from_fp8(codes: Array) -> Array:
    halves = np.left_shift(codes.view(np.int8), 7, dtype=np.int16) & ~0x4000
    return to_float32(halves.view(np.float16)) * np.float32(256)


def to_fp4(block: Array) -> Array:
    """The code of the nearest e2m1, ties to even, for magnitudes to 6. Overwrites the block."""
    return _to_minifloat(block, sign=8, mantissa_bits=1, min_exponent=0)


def from_fp4(pairs: Array) -> Array:
    """Twice as many columns: a byte holds two codes, the first in its low half."""
    values: Array = _FP4_PAIRS.take(pairs, mode="wrap")
    return values.view(np.float32)


def from_e8m0(codes: Array) -> Array:
    """2 ** (code - 127)"""
    return np.ldexp(np.float32(1), np.subtract(codes, 127, dtype=np.int32))


def _to_minifloat(block: Array, sign: int, mantissa_bits: int, min_exponent: int) -> Array:
    bits, signs = block.view(np.uint32), np.signbit(block).view(np.uint8) * np.uint8(sign)
    bits &= 0x7FFFFFFF
    codes = _round_sizes(bits, np.uint8, mantissa_bits, min_exponent)
    codes |= signs
    return codes


def _round_sizes(
    bits: Array, storage: type[np.unsignedinteger[Any]], mantissa_bits: int, min_exponent: int
) -> Array:
    """The bits of a shorter float, from those of float32 magnitudes, which are overwritten."""
    sizes, dropped = bits.view(np.float32), 23 - mantissa_bits
    # Adding a power of two 2**dropped times a value's own leaves that value's top bits in the
    # sum's lowest ones. Values below the smallest normal exponent share its spacing.
    exponents = np.clip(sizes, 2.0**min_exponent, 65536).view(np.uint32)
    exponents &= 0x7F800000
    exponents += dropped << 23
    sizes += exponents.view(np.float32)
    exponents >>= dropped
    bits += exponents
    codes = bits.astype(storage)
    codes -= storage(((127 + dropped + min_exponent) << mantissa_bits) & np.iinfo(storage).max)
    return codes
