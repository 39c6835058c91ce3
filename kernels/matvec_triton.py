"""A linear layer for one token, which takes as long as reading its weights does."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, packing
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import epilogue, norm_multiplier, norm_quant


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def matvec(x: Tensor, residual: Tensor | None, layer: Linear[Tensor], tiling: Tiling) -> Tensor:
    norm = layer.norm
    if norm and norm.bias is not None:  # only an RMS norm can be applied after the sum
        x, norm = norm_quant(x, norm)[0], None
    weight, width = layer.weight, len(layer.weight) // (1 + layer.gated)
    out = x.new_empty(1, width)
    _matvec[triton.cdiv(width, tiling.rows),](
        x, weight.view(torch.int32) if weight.dtype == torch.int16 else weight, layer.scale,
        layer.zero, norm.weight if norm else None, norm.eps if norm else 0.0, out, layer.bias,
        residual, width, x.shape[1], packing.group_of(layer), packing.unit_of(layer),
        layer.activation, layer.gated, tiling.rows, tiling.columns, bool(norm and norm.unit_offset),
        num_warps=tiling.warps, **launch.pdl_options(),
    )  # fmt: skip
    return out


@jit
def _matvec(
    X: Value, W: Value, Scale: Value, Zero: Value, Norm: Value, eps: Value, Out: Value, Bias: Value,
    Residual: Value, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, UNIT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    UNIT_OFFSET: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.arange(0, 2 * ROWS if GATED else ROWS)
    rows = (tl.minimum(tl.program_id(0) * ROWS + rows % ROWS, N - 1) + rows // ROWS * N).to(
        tl.int64
    )
    if W.dtype.element_ty == tl.int32:
        y, squares = _sum_int4(
            X, W, Scale, Zero, Norm, rows, K, GROUP, UNIT, COLUMNS, UNIT_OFFSET, USE_PDL
        )
    else:
        y, squares = _sum(X, W, Scale, Zero, Norm, rows, K, GROUP, COLUMNS, UNIT_OFFSET, USE_PDL)
    if Norm is not None:
        y *= tl.rsqrt(squares / K + eps)
    up = y
    if GATED:
        y, up = tl.split(tl.trans(tl.reshape(y, [2, ROWS])))
    epilogue(y, up, features, features, features < N, Out, Bias, Residual, N, ACTIVATION, GATED)


@jit
def _sum(
    X: Value, W: Value, Scale: Value, Zero: Value, Norm: Value, rows: Value, K: tl.constexpr,
    GROUP: tl.constexpr, COLUMNS: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> Value:  # fmt: skip
    """The first weights are already on their way while the kernel before this one finishes."""
    FOLD: tl.constexpr = 8
    sums, squares = (
        tl.zeros([rows.shape[0], COLUMNS // FOLD], tl.float32),
        tl.zeros([1, COLUMNS // FOLD], tl.float32),
    )
    for start in range(0, K, COLUMNS):
        k = (
            start + tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
        )  # so x and w share a layout
        mask = (k < K) | (K % COLUMNS == 0)
        w = tl.load(W + rows[:, None] * K + k, mask, other=0.0, eviction_policy="evict_first")
        pdl_wait(USE_PDL)
        x = tl.load(X + k, mask, other=0.0).to(tl.float32)
        if Norm is not None:
            squares += _fold(x * x, FOLD)
            x *= norm_multiplier(tl.load(Norm + k, mask, other=0.0), UNIT_OFFSET)
        if W.dtype.element_ty == tl.int8:  # through a float's low bits: the converter is slow
            w = ((w.to(tl.uint8, bitcast=True) ^ 128).to(tl.int32) | 0x4B000000).to(
                tl.float32, bitcast=True
            ) - 8388736.0
        w = w.to(tl.float32)
        group = rows[:, None] * (K // GROUP) + k // GROUP
        if Zero is not None:
            w -= tl.load(Zero + group, mask, other=0.0)
        if GROUP < K:
            w *= tl.load(Scale + group, mask, other=0.0)
        sums += _fold(w * x, FOLD)
    y = tl.sum(sums, 1)
    if Scale is not None and GROUP == K:
        y *= tl.load(Scale + rows)
    return y, tl.sum(squares)


@jit
def _sum_int4(
    X: Value, W: Value, Scale: Value, Zero: Value, Norm: Value, rows: Value, K: tl.constexpr,
    GROUP: tl.constexpr, UNIT: tl.constexpr, COLUMNS: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> Value:  # fmt: skip
    """A masked nibble is read as a denormal float, so a weight costs one AND and one FMA."""
    WORDS: tl.constexpr = UNIT // 8
    FOLD: tl.constexpr = 4
    sums, squares = (
        tl.zeros([rows.shape[0], COLUMNS // 8 // FOLD], tl.float32),
        tl.zeros([1, COLUMNS // 8], tl.float32),
    )
    for start in range(0, K // 8, COLUMNS // 8):
        word = start + tl.arange(0, COLUMNS // 8)[None, :]
        mask = (word < K // 8) | (K % COLUMNS == 0)
        w = tl.load(
            W + rows[:, None] * (K // 8) + word, mask, other=0, eviction_policy="evict_first"
        )
        k = 8 * (start + FOLD * tl.arange(0, COLUMNS // 8 // FOLD)[None, :])
        group, within = rows[:, None] * (K // GROUP) + k // GROUP, (k < K) | (K % COLUMNS == 0)
        scales = tl.load(Scale + group, within, other=0.0)
        middle = 8.0 if Zero is None else 8.0 + tl.load(Zero + group, within, other=0.0)
        pdl_wait(USE_PDL)
        pair = word // WORDS * (UNIT // 2) + word % WORDS
        part, total = tl.zeros(w.shape, tl.float32), tl.zeros_like(squares)
        for quarter in tl.static_range(4):
            even, odd = _load_pairs(X, pair + quarter * WORDS, mask)
            if Norm is not None:
                squares += even * even + odd * odd
                even_weight, odd_weight = _load_pairs(Norm, pair + quarter * WORDS, mask)
                even *= norm_multiplier(even_weight, UNIT_OFFSET)
                odd *= norm_multiplier(odd_weight, UNIT_OFFSET)
            total += even + odd
            part += _nibble_times(w, 4 * quarter, even)
            part += _nibble_times(w, 4 * quarter + 16, odd)
        sums += (_fold(part, FOLD) * 2.0**49 - middle * _fold(total, FOLD)) * scales
    return tl.sum(sums, 1), tl.sum(squares)


@jit
def _nibble_times(words: Value, BIT: tl.constexpr, x: Value) -> Value:
    """The nibble at BIT, times x, times 2**-49. Only the low 24 bits of a float count linearly."""
    SHIFT: tl.constexpr = 8 if BIT > 20 else 0
    masked = (words.to(tl.uint32, bitcast=True) >> SHIFT) & (15 << BIT - SHIFT)
    return masked.to(tl.float32, bitcast=True) * (x * 2.0 ** (100 - BIT + SHIFT))


@jit
def _fold(values: Value, FOLD: tl.constexpr) -> Value:
    """Add up the neighbours that one thread holds, so that few sums take registers."""
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // FOLD, FOLD]), 2)


@jit
def _load_pairs(Values: Value, pair: Value, mask: Value) -> Value:
    bits = tl.load(Values.to(tl.pointer_type(tl.int32)) + pair, mask, other=0)
    if Values.dtype.element_ty == tl.bfloat16:
        even, odd = (
            (bits << 16).to(tl.float32, bitcast=True),
            (bits & -65536).to(tl.float32, bitcast=True),
        )
    else:
        even = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        odd = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return even, odd
