"""Linear layers and experts of random weights in each format, and their results in float64."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from shardwright.formats import weights
from shardwright.formats.dequantize import dequantize
from shardwright.formats.weights import WeightFormat
from shardwright.kernels.operands import Linear, Norm, RoutedExperts

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


def random_norm(kind, columns, dtype, device):
    weight = torch.randn(columns) * 0.2 + (0 if kind == "unit-offset" else 1)
    bias = torch.randn(columns).to(device, dtype) if kind == "layer" else None
    return Norm(weight.to(device, dtype), bias, 1e-5, unit_offset=kind == "unit-offset")


def random_layer(kind, group, dtype, device, norm=None, bias=False, rows=96, columns=384, **form):
    stored = _format(kind, group or None, str(dtype).removeprefix("torch."))
    groups = rows, stored.num_groups(columns)
    if not stored.is_quantized:
        tensors = {"weight": (torch.randn(rows, columns) * 0.05).to(dtype)}
    else:
        weight, reach = _elements(stored, rows, columns)
        scale = (torch.randn(groups) * 0.02 + 0.1) / reach
        tensors = {"weight": weight, **_scales(stored, scale)}
    norm = norm and random_norm(norm, columns, dtype, device)
    if stored.zero_point:
        tensors["zero"] = torch.randint(-8, 8, groups).to(dtype)
    if bias:
        tensors["bias"] = torch.randn(rows).to(dtype)
    return Linear(
        format=stored,
        norm=norm,
        **{name: tensor.to(device) for name, tensor in tensors.items()},
        **form,
    )


def random_experts(kind, group, dtype, device, hidden, width, count, bias=False, **fields):
    own = fields.pop("own", range(count))
    layer = partial(random_layer, kind, group, dtype, device, bias=bias)
    up = layer(norm="rms", rows=2 * len(own) * width, columns=hidden, activation="silu", gated=True)
    logits = count + 1 if fields.get("shared_gate") else count
    router = random_layer("float", 0, torch.float32, device, None, bias, logits, hidden)
    return RoutedExperts(
        count=count,
        own=own,
        router=replace(router, weight=router.weight.to(dtype).float(), norm=up.norm),
        up=up,
        down=layer(rows=len(own) * hidden, columns=width),
        **fields,
    )


def _format(kind, group, dtype):
    element, *extras = kind.split()
    if element == "float":
        return WeightFormat(dtype)
    if element == "fp8-block":
        return weights.fp8(dtype, (1, group))
    if element.endswith("fp4"):
        return replace(getattr(weights, element)(dtype), group_size=group)
    activations = element if element == "fp8" or "rounds" in extras else None
    return WeightFormat(element, group, dtype, "zeros" in extras, activations)


def _elements(stored, rows, columns):
    """And about their largest value."""
    if stored.element == "fp8":
        return (torch.randn(rows, columns) * 90).clamp(-448, 448).to(torch.float8_e4m3fn), 200
    if stored.element == "int8":
        return torch.randint(-128, 128, (rows, columns), dtype=torch.int8), 128
    return torch.randint(256, (rows, columns // 2), dtype=torch.uint8), 8


def _scales(stored, scale):
    if stored.scale_dtype == "e8m0":
        return {"scale": torch.randint(118, 123, scale.shape, dtype=torch.uint8)}
    if stored.scale_dtype == "e4m3":  # each row has a range of its own, down to the subnormals
        shift = 2.0 ** torch.randint(-6, 9, (len(scale), 1))
        in_range = (torch.rand(scale.shape) * shift).to(torch.float8_e4m3fn)
        return {"scale": in_range, "global_scale": (2 * scale[:, :1] / shift).flatten()}
    return {"scale": scale.to(getattr(torch, stored.scale_dtype))}


def as_numpy(tensor):
    if tensor is None:
        return None
    bits = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8}
    return tensor.cpu().view(bits.get(tensor.dtype, tensor.dtype)).numpy()


def exact_norm(x, norm):
    x = x.double()
    if norm is None:
        return x
    weight = norm.weight.double() + (1 if norm.unit_offset else 0)
    if norm.bias is None:
        return F.rms_norm(x, x.shape[1:], weight, norm.eps)
    return F.layer_norm(x, x.shape[1:], weight, norm.bias.double(), norm.eps)


def exact_weight(layer):
    tensors = layer.weight, layer.scale, layer.zero, layer.global_scale
    weight = dequantize(layer.format, *map(as_numpy, tensors))
    return torch.from_numpy(weight).to(layer.weight.device, torch.float64)


def exact_linear(x, residual, layer):
    y = exact_norm(x, layer.norm) @ exact_weight(layer).T
    if layer.bias is not None:
        y += layer.bias
    if layer.gated:
        gate, up = y.chunk(2, 1)
        y = ACTIVATIONS[layer.activation](gate) * up
    elif layer.activation:
        y = ACTIVATIONS[layer.activation](y)
    return y if residual is None else y + residual
