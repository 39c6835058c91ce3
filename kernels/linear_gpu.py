"""Linear layers on a GPU: the ways to run one, and the way to take for a number of tokens."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwright.kernels import launch, matmul_triton, matvec_triton, packing, tilings
from shardwright.kernels import linear as plain
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import norm_quant, run_epilogue

SIZES = (1, 16, 32, 64, 128, 256)
"""A step takes the way of the first size that holds its tokens. Past them, the vendor's wins."""

_LEAST_FOR_INT8 = 17  # tokens, as cuBLAS demands


class Way(NamedTuple):
    kernel: Literal["vendor", "matvec", "matmul"]
    tiling: tuple[int, ...] = ()


Tuning = Mapping[str, Way]
"""The fastest ways that were measured, by `form`."""


def bind(layer: Linear[Tensor], tuning: Tuning | None = None) -> plain.Bound:
    if layer.weight.dtype == torch.float8_e4m3fn and not launch.has_fp8():
        return partial(plain.linear, layer=layer)
    layer, vendor = arranged(layer), Way("vendor")
    chosen = [(tuning or {}).get(form(layer, size)) or ways(layer, size)[0] for size in SIZES]
    runners = {way: runner(layer, way) for way in {*chosen, vendor}}

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        fitting = (way for size, way in zip(SIZES, chosen, strict=True) if len(x) <= size)
        return runners[next(fitting, vendor)](x, residual)

    return run


def arranged(layer: Linear[Tensor]) -> Linear[Tensor]:
    """With its weights as the kernels want them."""
    if layer.weight.dtype == torch.uint8 and _is_half(layer) and packing.unit_of(layer) >= 32:
        return replace(layer, weight=packing.rearrange_int4(layer.weight, packing.unit_of(layer)))
    return layer


def form(layer: Linear[Tensor], size: int) -> str:
    """All that bears on the speed of an arranged layer."""
    shape = f"{len(layer.weight)}x{packing.columns_of(layer)}/{packing.group_of(layer)}"
    traits = [layer.weight.dtype, shape, layer.activation, layer.norm and "norm", size]
    return " ".join(str(trait).removeprefix("torch.") for trait in traits if trait)


def ways(layer: Linear[Tensor], size: int) -> list[Way]:
    """The ways that are worth timing. The first is the one to take with no measurement."""
    if size == 1 and layer.weight.dtype != torch.uint8:
        return [Way("matvec", tiling) for tiling in tilings.for_matvec(layer)]
    least_unit = {torch.uint8: 1 << 30, torch.int16: 64}.get(layer.weight.dtype, 32)
    if not _is_half(layer) or packing.unit_of(layer) < least_unit:
        return [Way("vendor")]
    ours = [Way("matmul", tiling) for tiling in tilings.for_matmul(layer, size)]
    if layer.scale is None or (layer.quantize_activations and size > 128):
        return [Way("vendor"), *ours]
    return [*ours, Way("vendor")]


def runner(layer: Linear[Tensor], way: Way) -> plain.Bound:
    if way.kernel == "matvec":
        return partial(matvec_triton.matvec, layer=layer, tiling=matvec_triton.Tiling(*way.tiling))
    if way.kernel == "matmul":
        return partial(matmul_triton.matmul, layer=layer, tiling=matmul_triton.Tiling(*way.tiling))
    weight, scale = layer.weight, layer.scale
    if layer.quantize_activations and weight.shape[0] % 16 == weight.shape[1] % 16 == 0:
        assert scale is not None
        if weight.dtype == torch.int8:
            return partial(_int8, layer=layer)
        if weight.is_cuda and scale.dtype == torch.bfloat16:
            return partial(_fp8, layer=layer, row_scales=scale.float().T)
    return partial(_expanded, layer=layer)


def _is_half(layer: Linear[Tensor]) -> bool:
    return (layer.weight if layer.scale is None else layer.scale).element_size() == 2


def _expanded(x: Tensor, residual: Tensor | None, layer: Linear[Tensor]) -> Tensor:
    weight = layer.weight if layer.scale is None else packing.expand(layer, x.dtype)
    product = norm_quant(x, layer.norm)[0] @ weight.T
    del weight
    return run_epilogue(product, layer, residual)


def _int8(x: Tensor, residual: Tensor | None, layer: Linear[Tensor]) -> Tensor:
    if len(x) < _LEAST_FOR_INT8:
        return _expanded(x, residual, layer)
    rounded, scales = norm_quant(x, layer.norm, layer.weight.dtype)
    return run_epilogue(torch._int_mm(rounded, layer.weight.T), layer, residual, scales)


def _fp8(x: Tensor, residual: Tensor | None, layer: Linear[Tensor], row_scales: Tensor) -> Tensor:
    rounded, scales = norm_quant(x, layer.norm, layer.weight.dtype)
    assert scales is not None
    product = torch._scaled_mm(
        rounded, layer.weight.T, scales, row_scales, out_dtype=x.dtype, use_fast_accum=True
    )
    return run_epilogue(product, layer, residual)
