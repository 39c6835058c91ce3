"""What the small floats mean, against ml_dtypes."""

import ml_dtypes
import numpy as np

from shardwright.formats import floats, weights
from shardwright.formats.dequantize import dequantize, pack


def test_fp4_rounds_to_nearest_even():
    values = np.arange(-6 * 64, 6 * 64 + 1, dtype=np.float32) / 64  # every tie is among them
    expected = values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    assert np.array_equal(floats.to_fp4(values), expected)


def test_halves_round_to_nearest_even():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    ends = np.array([65519, 65520, 1e30, np.inf, 1e-30], np.float32)
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 7e4), ends])
    values = np.concatenate([values, -values])
    with np.errstate(over="ignore"):
        assert floats.from_float32(values, "float16").tobytes() == values.astype("f2").tobytes()


def test_fp4_formats_dequantize():
    random = np.random.default_rng(0)
    codes = random.integers(16, size=(125, 64), dtype=np.uint8)
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)

    format, scales = weights.mxfp4("bfloat16"), np.arange(250, dtype=np.uint8).reshape(125, 2)
    factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, 1)
    assert np.array_equal(dequantize(format, pack(format, codes), scales), values * factors)

    format, scales = weights.nvfp4("bfloat16"), random.integers(127, size=(125, 4), dtype=np.uint8)
    by_row = random.random(125, np.float32)
    factors = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * by_row[:, None]
    found = dequantize(format, pack(format, codes), scales, global_scale=by_row)
    assert np.array_equal(found, values * factors.repeat(16, 1))
