"""Linear layers in plain PyTorch: the definition, and a CPU's path for long steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.formats.weights import Element, storage_dtype
from shardwright.kernels.footprints import CPU_WIDENED_VALUES
from shardwright.kernels.operands import Activation, Linear, Norm

Bound = Callable[[Tensor, Tensor | None], Tensor]
"""A layer with its weights, as a function of the input and the residual."""
Multiply = Callable[[Tensor, Linear[Tensor]], Tensor]

FP8_MAX = 448.0
INT8_REACH = 127.50002
"""compressed-tensors' 127.5, and a little more so that a negative peak is never a tie."""

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
_ZERO = torch.zeros(())


def normalize(x: Tensor, norm: Norm[Tensor]) -> Tensor:
    """In the weight's dtype. `x` may be float32, as a sum of ranks is."""
    # In 16 bits, 1 + weight would lose most of a small weight.
    if norm.unit_offset or x.dtype != norm.weight.dtype:
        return normalize(x.float(), _in_float32(norm)).to(norm.weight.dtype)
    if norm.bias is not None:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    if x.is_cpu and x.numel() == x.shape[-1]:  # rms_norm is a dozen operators there
        mean_square = torch.linalg.vector_norm(x, dtype=torch.float32).item() ** 2 / x.shape[-1]
        return torch.addcmul(_ZERO, x, norm.weight, value=(mean_square + norm.eps) ** -0.5)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def add_norm(x: Tensor, norm: Norm[Tensor] | None, residual: Tensor) -> Tensor:
    """residual + norm(x), in the residual's dtype. `x` may be float32, as a sum of ranks is."""
    if norm is not None and x.dtype == norm.weight.dtype:
        x = normalize(x, norm)
    elif norm is not None:
        x = normalize(x.float(), _in_float32(norm))
    return (residual + x).to(residual.dtype)


def _in_float32(norm: Norm[Tensor]) -> Norm[Tensor]:
    weight = norm.weight.float()
    bias = None if norm.bias is None else norm.bias.float()
    return Norm(weight + 1 if norm.unit_offset else weight, bias, norm.eps)


def unpack_int4(packed: Tensor) -> Tensor:
    """Each half of a byte in a byte of its own, the low one first."""
    pairs = packed.short()
    return (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.uint8)


def dequantize(
    element: Element, weight: Tensor, scale: Tensor | None, zero: Tensor | None = None
) -> Tensor:
    """Stored rows as float32."""
    if element == "int4":
        values = unpack_int4(weight).float().sub_(8)
    elif element == "fp4":  # moved into a half's bits, where it is 2**14 times smaller
        codes = unpack_int4(weight).short()
        halves = (codes << 12 | codes << 9).bitwise_and_(~0x71FF)
        values = halves.view(torch.float16).float().mul_(2**14)
    elif element == "fp8":  # moved into a half's bits, which converts faster
        halves = weight.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        values = halves.view(torch.float16).float().mul_(256)
    else:
        values = weight.float()
    if scale is None:
        return values
    groups = values.view(*scale.shape, -1)
    if zero is not None:
        groups -= zero[..., None]
    return groups.mul_(scale.float()[..., None]).flatten(1)


def dequantize_rows(layer: Linear[Tensor], rows: slice = slice(None)) -> Tensor:
    """Rows of a layer's weight as float32."""
    scale, zero = (None if part is None else part[rows] for part in (layer.scale, layer.zero))
    if scale is not None and layer.format.scale_dtype == "e8m0":
        scale = torch.exp2(scale.float() - 127)
    if scale is not None and layer.global_scale is not None:
        scale = dequantize("fp8", scale, None).mul_(layer.global_scale[rows, None])
    return dequantize(layer.format.element, layer.weight[rows], scale, zero)


def bind_in_order(layer: Linear[Tensor], bind: Callable[[Linear[Tensor]], Bound]) -> Bound:
    """Bind a layer that may want its inputs in another order. A norm can follow the gather."""
    order, norm = layer.input_order, layer.norm
    if order is None:
        return bind(layer)
    if norm:
        bias = None if norm.bias is None else norm.bias[order]
        norm = replace(norm, weight=norm.weight[order], bias=bias)
    run = bind(replace(layer, norm=norm, input_order=None))
    return lambda x, residual: run(x.index_select(1, order), residual)


def round_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row as int8 or float8 values, and the float32 scale that brings it back."""
    reach = INT8_REACH if dtype == torch.int8 else FP8_MAX
    scale = x.float().abs().amax(-1, keepdim=True).clamp_(min=1e-12) / reach
    if dtype == torch.int8:
        return (x / scale).round_().clamp_(-128, 127).to(dtype), scale
    return (x / scale).clamp_(-reach, reach).to(dtype), scale


def fake_quantize(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row rounded to int8 or float8 and scaled back, in float32."""
    values, scale = round_rows(x, dtype)
    return dequantize("int8" if dtype == torch.int8 else "fp8", values, scale)


def as_multiplied(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    """The input, with the rounding of the layer's activation format."""
    if layer.format.activations is None:
        return x
    return fake_quantize(x, getattr(torch, storage_dtype(layer.format.activations)))


def matmul(x: Tensor, layer: Linear[Tensor]) -> Tensor:
    """x @ weight.T in float32, dequantizing a few rows of the weight at a time."""
    weight = layer.weight
    x = as_multiplied(x, layer).float()
    step = max(16, CPU_WIDENED_VALUES // x.shape[1])
    product = x.new_empty(len(x), len(weight))
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        torch.mm(x, dequantize_rows(layer, rows).T, out=product[:, rows])
    return product


def linear(
    x: Tensor,
    residual: Tensor | None,
    layer: Linear[Tensor],
    multiply: Multiply = matmul,
) -> Tensor:
    y = multiply(normalize(x, layer.norm) if layer.norm else x, layer)
    if layer.bias is not None:
        y += layer.bias
    if layer.activation and layer.gated:
        gate, up = y.chunk(2, dim=-1)
        y = ACTIVATIONS[layer.activation](gate).mul_(up)
    elif layer.activation:
        y = ACTIVATIONS[layer.activation](y)
    if residual is not None:
        y += residual
    return y if y.dtype == x.dtype else y.to(x.dtype)
