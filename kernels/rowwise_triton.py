"""Kernels that go token by token, before and after a matmul that another kernel does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.launch import Value, await_previous, jit
from shardwright.kernels.linear import FP8_MAX, INT8_REACH
from shardwright.kernels.operands import Linear, Norm

_FP8_MAX, _INT8_REACH = tl.constexpr(FP8_MAX), tl.constexpr(INT8_REACH)


def prepare(
    x: Tensor, norm: Norm[Tensor] | None, rounded_to: torch.dtype | None = None
) -> tuple[Tensor, Tensor | None]:
    """The input after its norm. As int8 or float8 it comes with a scale for each token."""
    if norm is None and rounded_to is None:
        return x, None
    tokens, width = x.shape
    out = torch.empty_like(x, dtype=rounded_to or x.dtype)
    scales = x.new_empty(tokens, 1, dtype=torch.float32) if rounded_to else None
    parameters = (norm.weight, norm.bias, norm.eps) if norm else (None, None, 0.0)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 1024, 4), 16)
    _prepare[tokens,](
        x, out, scales, *parameters, width, block, num_warps=warps, **launch.chained()
    )
    return out, scales


def finish(
    product: Tensor, layer: Linear[Tensor], residual: Tensor | None, scales: Tensor | None = None
) -> Tensor:
    """The bias, the activation and the residual. An int32 product comes with its tokens' scales."""
    if layer.bias is None and layer.activation is None and residual is None and scales is None:
        return product
    tokens, width = len(product), product.shape[1] // (1 + layer.gated)
    out, row_scales = product, None if scales is None else layer.scale
    if layer.gated or row_scales is not None:
        out = (product if row_scales is None else row_scales).new_empty(tokens, width)
    _finish[tokens, triton.cdiv(width, 2048)](
        product, scales, row_scales, out, layer.bias, residual, width, layer.activation,
        layer.gated, 2048, **launch.chained(),
    )  # fmt: skip
    return out


@jit
def round_to(x: Value, peak: Value, Out: Value) -> Value:
    """Values fit for Out's 8-bit type, and the scale that brings them back."""
    reach: tl.constexpr = _INT8_REACH if Out.dtype.element_ty == tl.int8 else _FP8_MAX
    scale = tl.maximum(peak, 1e-12) / reach
    x = tl.clamp(x * (1 / scale), -reach, reach)
    if Out.dtype.element_ty == tl.int8:
        x = tl.minimum(tl.floor(x + 0.5), 127.0)
    return x, scale


@jit
def epilogue(
    y: Value, up: Value, features: Value, place: Value, real: Value, Out: Value, Bias: Value,
    Residual: Value, N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Finish and store float32 products. `up` holds the second half of a gated layer."""
    if Bias is not None:
        y += tl.load(Bias + features, features < N)
        if GATED:
            up += tl.load(Bias + N + features, features < N)
    if ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    elif ACTIVATION == "relu":
        y = tl.maximum(y, 0.0)
    if GATED:
        y *= up
    if Residual is not None:
        y += tl.load(Residual + place, real)
    tl.store(Out + place, y, real)


@jit
def _prepare(
    X: Value, Out: Value, Scales: Value, Weight: Value, Bias: Value, eps: Value, K: tl.constexpr,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    place, real = tl.program_id(0).to(tl.int64) * K + columns, columns < K
    if Weight is not None:
        weight = tl.load(Weight + columns, real, other=0.0)
    await_previous(CHAINED)
    x = tl.load(X + place, real, other=0.0).to(tl.float32)
    if Bias is not None:
        x = tl.where(real, x - tl.sum(x) / K, 0.0)
    if Weight is not None:
        x *= tl.rsqrt(tl.sum(x * x) / K + eps) * weight
    if Bias is not None:
        x += tl.load(Bias + columns, real, other=0.0)
    if Scales is not None:
        x, scale = round_to(x, tl.max(tl.abs(x)), Out)
        tl.store(Scales + tl.program_id(0), scale)
    tl.store(Out + place, x.to(Out.dtype.element_ty), real)


@jit
def _finish(
    Product: Value, Scales: Value, RowScales: Value, Out: Value, Bias: Value, Residual: Value,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, real = Product + token * (2 * N if GATED else N) + features, features < N
    await_previous(CHAINED)
    y = tl.load(source, real).to(tl.float32)
    up = tl.load(source + N, real).to(tl.float32) if GATED else y
    if Scales is not None:
        y *= tl.load(Scales + token) * tl.load(RowScales + features, real)
        if GATED:
            up *= tl.load(Scales + token) * tl.load(RowScales + N + features, real)
    epilogue(y, up, features, token * N + features, real, Out, Bias, Residual, N, ACTIVATION, GATED)
