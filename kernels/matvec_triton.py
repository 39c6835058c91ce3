"""A linear layer for one token, which takes as long as reading its weights does."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, packing
from shardwright.kernels.launch import await_previous, prefetch
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import epilogue, prepare


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    ahead: int = 1 << 16
    """The bytes of each row to fetch into L2 while the kernel before this one still runs."""
    fused: bool = True


def matvec(x: Tensor, residual: Tensor | None, layer: Linear[Tensor], tiling: Tiling) -> Tensor:
    norm = layer.norm
    if norm and (norm.bias is not None or not tiling.fused):  # only an RMS norm can be applied after the sum
        x, norm = prepare(x, norm)[0], None
    weight, width = layer.weight, len(layer.weight) // (1 + layer.gated)
    out = x.new_empty(1, width)
    _matvec[triton.cdiv(width, tiling.rows),](
        x, weight.view(torch.int32) if weight.dtype == torch.int16 else weight, layer.scale,
        norm.weight if norm else None, norm.eps if norm else 0.0, out, layer.bias, residual,
        width, x.shape[1], packing.group_of(layer), packing.unit_of(layer), layer.activation, layer.gated,
        tiling.rows, tiling.columns, tiling.ahead, num_warps=tiling.warps, **launch.chained(),
    )  # fmt: skip
    return out


@triton.jit
def _matvec(
    X, W, Scale, Norm, eps, Out, Bias, Residual,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, UNIT: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = features if N % ROWS == 0 else tl.minimum(features, N - 1)
    if GATED:
        rows = tl.interleave(rows, rows + N)
    rows = rows.to(tl.int64)
    INT4: tl.constexpr = W.dtype.element_ty == tl.int32
    STRIDE: tl.constexpr = K // 8 if INT4 else K
    prefetch(W + rows * STRIDE, STRIDE * W.dtype.element_ty.primitive_bitwidth // 8, AHEAD, CHAINED)
    await_previous(CHAINED)
    if INT4:
        y, squares = _sum_int4(X, W, Scale, Norm, rows, K, GROUP, UNIT, COLUMNS)
    else:
        y, squares = _sum(X, W, Scale, Norm, rows, K, GROUP, COLUMNS)
    if Norm is not None:
        y *= tl.rsqrt(squares / K + eps)
    up = y
    if GATED:
        y, up = tl.split(tl.reshape(y, [ROWS, 2]))
    epilogue(y, up, features, features, features < N, Out, Bias, Residual, N, ACTIVATION, GATED)


@triton.jit
def _sum(X, W, Scale, Norm, rows, K: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr):
    sums, squares = tl.zeros([rows.shape[0], COLUMNS], tl.float32), tl.zeros([1, COLUMNS], tl.float32)
    for start in range(0, K, COLUMNS):
        k = start + tl.arange(0, COLUMNS)[None, :]
        real = (k < K) | (K % COLUMNS == 0)
        w = tl.load(W + rows[:, None] * K + k, real, other=0.0, eviction_policy="evict_first")
        x = tl.load(X + k, real, other=0.0).to(tl.float32)
        if Norm is not None:
            squares += x * x
            x *= tl.load(Norm + k, real, other=0.0)
        if W.dtype.element_ty == tl.int8:  # through a float's low bits: the converter is slow
            w = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
        w = w.to(tl.float32)
        if GROUP < K:
            w *= tl.load(Scale + rows[:, None] * (K // GROUP) + k // GROUP, real, other=0.0)
        sums += w * x
    y = tl.sum(sums, 1)
    if Scale is not None and GROUP == K:
        y *= tl.load(Scale + rows)
    return y, tl.sum(squares)


@triton.jit
def _sum_int4(X, W, Scale, Norm, rows, K: tl.constexpr, GROUP: tl.constexpr, UNIT: tl.constexpr, COLUMNS: tl.constexpr):
    """A masked nibble is read as a denormal float, so a weight costs one AND and one FMA."""
    WORDS: tl.constexpr = UNIT // 8
    sums, squares = tl.zeros([rows.shape[0], COLUMNS // 8], tl.float32), tl.zeros([1, COLUMNS // 8], tl.float32)
    for start in range(0, K // 8, COLUMNS // 8):
        word = start + tl.arange(0, COLUMNS // 8)[None, :]
        real = (word < K // 8) | (K % COLUMNS == 0)
        w = tl.load(W + rows[:, None] * (K // 8) + word, real, other=0, eviction_policy="evict_first")
        scales = tl.load(Scale + rows[:, None] * (K // GROUP) + word // (GROUP // 8), real, other=0.0)
        pair = word // WORDS * (UNIT // 2) + word % WORDS
        part, total = tl.zeros_like(sums), tl.zeros_like(squares)
        for quarter in tl.static_range(4):
            even, odd = _load_pairs(X, pair + quarter * WORDS, real)
            if Norm is not None:
                squares += even * even + odd * odd
                even_weight, odd_weight = _load_pairs(Norm, pair + quarter * WORDS, real)
                even, odd = even * even_weight, odd * odd_weight
            total += even + odd
            mask, gain = 15 << 4 * quarter, 2.0 ** (100 - 4 * quarter)
            part += (w & mask).to(tl.float32, bitcast=True) * (even * gain)
            part += ((w >> 16) & mask).to(tl.float32, bitcast=True) * (odd * gain)
        sums += (part * 2.0**49 - 8 * total) * scales
    return tl.sum(sums, 1), tl.sum(squares)


@triton.jit
def _load_pairs(Values, pair, real):
    bits = tl.load(Values.to(tl.pointer_type(tl.int32)) + pair, real, other=0)
    if Values.dtype.element_ty == tl.bfloat16:
        even, odd = (bits << 16).to(tl.float32, bitcast=True), (bits & -65536).to(tl.float32, bitcast=True)
    else:
        even = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        odd = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return even, odd
