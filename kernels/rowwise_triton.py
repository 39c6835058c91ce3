"""Kernels that go token by token: norms, activation quantization, and the epilogue of a matmul."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from shardwright.kernels import launch
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.linear import FP8_MAX, INT8_REACH
from shardwright.kernels.operands import Linear, Norm

_FP8_MAX = tl.constexpr(FP8_MAX)
_INT8_REACH = tl.constexpr(INT8_REACH)
_EPILOGUE_BLOCK = 2048


def norm_quant(
    x: Tensor,
    norm: Norm[Tensor] | None,
    quantize_to: torch.dtype | None = None,
    launch_next_early: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The input after its norm. As int8 or float8 it comes with [tokens, 1] float32 scales.

    With `launch_next_early`, the next kernel starts even before this one's input is ready, and can
    load weights meanwhile. Until its PDL wait it must read nothing else.
    """
    if norm is None and quantize_to is None:
        return x, None
    out = torch.empty_like(x, dtype=quantize_to or x.dtype)
    scales = x.new_empty(len(x), 1, dtype=torch.float32) if quantize_to else None
    _launch_norm(x, norm, out, scales=scales, residual=None, launch_next_early=launch_next_early)
    return out, scales


def add_norm(x: Tensor, norm: Norm[Tensor] | None, residual: Tensor) -> Tensor:
    """residual + norm(x), in the residual's dtype."""
    out = torch.empty_like(residual)
    _launch_norm(x, norm, out, scales=None, residual=residual, launch_next_early=False)
    return out


def norm_arguments(norm: Norm[Tensor] | None) -> dict[str, Any]:
    return {
        "NormWeight": norm.weight if norm else None,
        "NormBias": norm.bias if norm else None,
        "eps": norm.eps if norm else 0.0,
        "UNIT_OFFSET": bool(norm and norm.unit_offset),
    }


def _launch_norm(
    x: Tensor,
    norm: Norm[Tensor] | None,
    out: Tensor,
    scales: Tensor | None,
    residual: Tensor | None,
    launch_next_early: bool,
) -> None:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    _norm[tokens,](
        X=x,
        Residual=residual,
        Out=out,
        Scales=scales,
        K=width,
        BLOCK=block,
        LAUNCH_NEXT_EARLY=launch_next_early,
        num_warps=min(max(block // 1024, 4), 16),
        **norm_arguments(norm),
        **launch.pdl_options(),
    )


def run_epilogue(
    product: Tensor,
    layer: Linear[Tensor],
    residual: Tensor | None,
    token_scales: Tensor | None = None,
) -> Tensor:
    """Bias, activation and residual, after cuBLAS. An int32 product comes with `token_scales`."""
    if all(step is None for step in (layer.bias, layer.activation, residual, token_scales)):
        return product
    tokens = len(product)
    width = product.shape[1] // 2 if layer.gated else product.shape[1]
    row_scales = None if token_scales is None else layer.scale
    if row_scales is not None:
        out = row_scales.new_empty(tokens, width)
    elif layer.gated:
        out = product.new_empty(tokens, width)
    else:
        out = product
    _epilogue[tokens, triton.cdiv(width, _EPILOGUE_BLOCK)](
        Product=product,
        TokenScales=token_scales,
        RowScales=row_scales,
        Out=out,
        Bias=layer.bias,
        Residual=residual,
        N=width,
        ACTIVATION=layer.activation,
        GATED=layer.gated,
        BLOCK=_EPILOGUE_BLOCK,
        **launch.pdl_options(),
    )
    return out


@jit
def norm_multiplier(weight: Value, UNIT_OFFSET: tl.constexpr) -> Value:
    """What a norm's stored weight multiplies by, in float32."""
    weight = weight.to(tl.float32)
    if UNIT_OFFSET:
        weight += 1.0
    return weight


@jit
def apply_norm(
    x: Value, weight: Value, Bias: Value, eps: Value, K: tl.constexpr, UNIT_OFFSET: tl.constexpr
) -> Value:
    """Of one token's K features in float32, padded with zeros. With no weight there is no norm."""
    columns = tl.arange(0, x.shape[0])
    if Bias is not None:
        x = tl.where(columns < K, x - tl.sum(x) / K, 0.0)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x) / K + eps) * norm_multiplier(weight, UNIT_OFFSET)
    if Bias is not None:
        x += tl.load(Bias + columns, columns < K, other=0.0)
    return x


@jit
def quantize(x: Value, amax: Value, Out: Value) -> Value:
    """Values in the range of Out's 8-bit type, and the scale that brings them back."""
    reach: tl.constexpr = _INT8_REACH if Out.dtype.element_ty == tl.int8 else _FP8_MAX
    scale = tl.maximum(amax, 1e-12) / reach
    x = tl.clamp(x * (1 / scale), -reach, reach)
    if Out.dtype.element_ty == tl.int8:
        x = tl.minimum(tl.floor(x + 0.5), 127.0)
    return x, scale


@jit
def epilogue(
    y: Value, up: Value, expert: Value, features: Value, token: Value, mask: Value, Out: Value,
    Bias: Value, Residual: Value, N: tl.constexpr, UP: tl.constexpr, ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Bias, activation, residual and store. `up` is a gated layer's second half, from row UP on."""
    offsets = token * N + features
    if Bias is not None:
        y += tl.load(Bias + expert * N + features, features < N)
        if GATED:
            up += tl.load(Bias + UP + expert * N + features, features < N)
    if CLAMP is not None:  # the limit and the alpha of a `ClampedSwiglu`
        y = tl.minimum(y, CLAMP[0])
        y *= tl.sigmoid(CLAMP[1] * y)
        up = tl.clamp(up, -CLAMP[0], CLAMP[0]) + 1.0
    elif ACTIVATION == "silu":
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
        y += tl.load(Residual + offsets, mask)
    tl.store(Out + offsets, y, mask)


@jit
def _norm(
    X: Value, NormWeight: Value, NormBias: Value, eps: Value, Residual: Value, Out: Value,
    Scales: Value, K: tl.constexpr, UNIT_OFFSET: tl.constexpr, BLOCK: tl.constexpr,
    LAUNCH_NEXT_EARLY: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    if USE_PDL and LAUNCH_NEXT_EARLY:
        gdc_launch_dependents()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * K + columns
    mask = columns < K
    weight = None if NormWeight is None else tl.load(NormWeight + columns, mask, other=0.0)
    pdl_wait(USE_PDL)
    x = tl.load(X + offsets, mask, other=0.0).to(tl.float32)
    if Residual is not None:
        residual = tl.load(Residual + offsets, mask, other=0.0)
    x = apply_norm(x, weight, NormBias, eps, K, UNIT_OFFSET)
    if Residual is not None:
        x += residual
    if Scales is not None:
        x, scale = quantize(x, tl.max(tl.abs(x)), Out)
        tl.store(Scales + tl.program_id(0), scale)
    tl.store(Out + offsets, x.to(Out.dtype.element_ty), mask)


@jit
def _epilogue(
    Product: Value, TokenScales: Value, RowScales: Value, Out: Value, Bias: Value, Residual: Value,
    N: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = features < N
    source = Product + token * (2 * N if GATED else N) + features
    pdl_wait(USE_PDL)
    y = tl.load(source, mask).to(tl.float32)
    up = tl.load(source + N, mask).to(tl.float32) if GATED else y
    if TokenScales is not None:
        token_scale = tl.load(TokenScales + token)
        y *= token_scale * tl.load(RowScales + features, mask)
        if GATED:
            up *= token_scale * tl.load(RowScales + N + features, mask)
    epilogue(y, up, 0, features, token, mask, Out, Bias, Residual, N, N, ACTIVATION, None, GATED)
