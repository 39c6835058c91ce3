"""A second reading of quantized checkpoints, from their publishers' definitions.

It shares nothing with checkpoints/quantized.py or formats/, so a fault there shows in validation.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardwright.checkpoints.stored import Stored
from shardwright.validation.matrices import Matrix, as_stored

VALUES = ("weight", "qweight", "weight_packed")
"""The names under which a module may store its matrix."""

Parts = Mapping[str, Stored]
"""A module's tensors, by the last part of their names."""

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight outputs


def dequantized(parts: Parts, settings: Mapping[str, Any]) -> Matrix | None:
    """None for a module that is stored in float. `settings` is the `quantization_config`."""
    if "qweight" in parts:
        return _awq(parts) if settings.get("quant_method") == "awq" else _gptq(parts, settings)
    scales = parts.get("weight_scale") or parts.get("weight_scale_inv")
    if scales is None:
        return None
    values = parts.get("weight_packed") or parts["weight"]
    if values.dtype == "uint8":
        return fp4(values, scales, _global_scale(parts))
    return scaled(parts, values, scales, settings)


def fp4(codes: Stored, scales: Stored, global_scale: float = 1.0) -> Matrix:
    """NVFP4, whose scales are E4M3, or MXFP4, whose scales are exponents with a bias of 127."""
    pairs, factors = as_stored(codes), as_stored(scales)

    def read(rows: range) -> Tensor:
        packed, scale = pairs.read(rows).int(), factors.read(rows).float()
        if scales.dtype == "uint8":
            scale = torch.exp2(scale - 127)
        values = _E2M1[torch.stack([packed & 15, packed >> 4], -1)].view(*scale.shape, -1)
        return (values * (scale * global_scale)[..., None]).flatten(1)

    return Matrix((pairs.shape[0], 2 * pairs.shape[1]), read)


def _global_scale(parts: Parts) -> float:
    """ModelOpt multiplies by it, and compressed-tensors divides."""
    if stored := parts.get("weight_scale_2"):
        return float(as_stored(stored).whole())
    if stored := parts.get("weight_global_scale"):
        return 1 / float(as_stored(stored).whole())
    return 1.0


def scaled(parts: Parts, values: Stored, scales: Stored, settings: Mapping[str, Any]) -> Matrix:
    """compressed-tensors' integers, and FP8 with a scale for each tensor, row, group or block."""
    stored, factors = as_stored(values), as_stored(scales)
    height, width = stored.shape
    bits = 0
    if values.dtype == "int32":
        columns = int(as_stored(parts["weight_shape"]).whole()[1])
        bits, width = (4 if columns > 4 * width else 8), columns
    block = [math.ceil(height / factors.shape[0]), math.ceil(width / factors.shape[1])]
    for given in _block_shapes(settings):  # the last blocks may be partial
        if (math.ceil(height / given[0]), math.ceil(width / given[1])) == factors.shape:
            block = given
    groups = torch.arange(width) // block[1]
    if (order := parts.get("weight_g_idx")) and (given_groups := _indices(order)).min() >= 0:
        groups = given_groups
    zero_points = parts.get("weight_zero_point")

    def read(rows: range) -> Tensor:
        weights = stored.read(rows)
        weights = (_unpack(weights, bits)[:, :width] - 2 ** (bits - 1) if bits else weights).float()
        scale_rows = torch.arange(rows.start, rows.stop) // block[0]
        if zero_points and zero_points.dtype == "int32":  # packed along the outputs
            words = as_stored(zero_points.transposed()).read(range(factors.shape[1]))
            weights -= (_unpack(words, bits).T[scale_rows] - 2 ** (bits - 1))[:, groups]
        elif zero_points:
            weights -= as_stored(zero_points).whole()[scale_rows][:, groups]
        return weights * factors.pick(scale_rows).whole()[:, groups]

    return Matrix((height, width), read)


def _block_shapes(settings: Mapping[str, Any]) -> list[list[int]]:
    groups = (settings.get("config_groups") or {}).values()
    shapes = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return [shape for shape in (settings.get("weight_block_size"), *shapes) if shape]


def _gptq(parts: Parts, settings: Mapping[str, Any]) -> Matrix:
    """Inputs are packed in `qweight` [inputs, outputs], and outputs in `qzeros`."""
    bits = 32 * parts["qzeros"].shape[1] // parts["scales"].shape[1]
    words, scales = (as_stored(parts[name].transposed()) for name in ("qweight", "scales"))
    width = words.shape[1] * 32 // bits
    groups = torch.arange(width) // (width // scales.shape[1])
    if order := parts.get("g_idx"):
        groups = _indices(order)
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"

    def read(rows: range) -> Tensor:
        packed_zeros = as_stored(parts["qzeros"]).read(range(scales.shape[1])).long()
        if layout == "gptq":  # its writer took one from each value of the word at once
            packed_zeros += sum(1 << shift for shift in range(0, 32, bits))
        zeros = _unpack(packed_zeros, bits).T[rows.start : rows.stop]
        steps = _unpack(words.read(rows), bits) - zeros[:, groups]
        return steps.float() * scales.read(rows).float()[:, groups]

    return Matrix((words.shape[0], width), read)


def _awq(parts: Parts) -> Matrix:
    """Outputs are packed eight to a word, in both `qweight` [inputs, outputs] and `qzeros`."""
    scales = as_stored(parts["scales"].transposed())
    width = parts["qweight"].shape[0]
    groups = torch.arange(width) // (width // scales.shape[1])

    def unpacked(name: str, rows: range) -> Tensor:
        words = range(rows.start // 8, math.ceil(rows.stop / 8))
        nibbles = _unpack(as_stored(parts[name].transposed()).read(words).T, 4)
        by_output: Tensor = nibbles.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1).T
        return by_output[rows.start % 8 :][: len(rows)]

    def read(rows: range) -> Tensor:
        steps = unpacked("qweight", rows) - unpacked("qzeros", rows)[:, groups]
        return steps.float() * scales.read(rows).float()[:, groups]

    return Matrix((scales.shape[0], width), read)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Unsigned values along the columns, from each 32-bit word's lowest bits up."""
    shifts = torch.arange(0, 32, bits, dtype=words.dtype)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _indices(stored: Stored) -> Tensor:
    return as_stored(stored).whole().flatten().long()
