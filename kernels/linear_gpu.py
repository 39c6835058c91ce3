"""Linear layers on a GPU: which kernel runs, by the weights' format and the number of tokens."""

from dataclasses import replace
from functools import partial

import torch
import triton
from torch import Tensor

from shardwright.kernels import launch, matmul_triton, matvec_triton, packing
from shardwright.kernels import linear as plain
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import finish, prepare

_MOST_FOR_PACKED = 256  # tokens. Past this it is faster to expand the weights for cuBLAS
_LEAST_FOR_INT8 = 17  # tokens, as cuBLAS demands


def bind(layer: Linear[Tensor]) -> plain.Bound:
    weight, scale = layer.weight, layer.scale
    halves = scale is not None and scale.element_size() == 2
    if weight.dtype == torch.float8_e4m3fn and not launch.has_fp8():
        return partial(plain.linear, layer=layer)
    if weight.dtype == torch.uint8 and halves and packing.unit_of(layer) >= 32:
        layer = replace(layer, weight=packing.rearrange_int4(weight, packing.unit_of(layer)))
    one = None if layer.weight.dtype == torch.uint8 else _matvec_tiling(layer)
    least_unit = {torch.int16: 64, torch.int8: 32}.get(layer.weight.dtype)
    packed = halves and least_unit is not None and packing.unit_of(layer) >= least_unit
    many = partial(_expanded, layer=layer)
    if _fits_fp8_matmul(layer) and scale is not None:
        many = partial(_fp8, layer=layer, row_scales=scale.float().T)
    elif layer.rounds_input and weight.dtype == torch.int8 and _is_aligned(weight):
        many = partial(_int8, layer=layer)

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        if one and len(x) == 1:
            return matvec_triton.matvec(x, residual, layer, one)
        if packed and len(x) <= _MOST_FOR_PACKED:
            return matmul_triton.matmul(x, residual, layer, _matmul_tiling(layer, len(x)))
        return many(x, residual)

    return run


def _expanded(x: Tensor, residual: Tensor | None, layer: Linear[Tensor]) -> Tensor:
    weight = layer.weight if layer.scale is None else packing.expand(layer, x.dtype)
    return finish(prepare(x, layer.norm)[0] @ weight.T, layer, residual)


def _is_aligned(weight: Tensor) -> bool:
    return weight.shape[0] % 16 == weight.shape[1] % 16 == 0


def _int8(x: Tensor, residual: Tensor | None, layer: Linear[Tensor]) -> Tensor:
    if len(x) < _LEAST_FOR_INT8:
        return _expanded(x, residual, layer)
    rounded, scales = prepare(x, layer.norm, layer.weight.dtype)
    return finish(torch._int_mm(rounded, layer.weight.T), layer, residual, scales)


def _fits_fp8_matmul(layer: Linear[Tensor]) -> bool:
    weight = layer.weight
    bfloat16 = layer.scale is not None and layer.scale.dtype == torch.bfloat16
    return (
        weight.dtype == torch.float8_e4m3fn and weight.is_cuda and _is_aligned(weight) and bfloat16
    )


def _fp8(x: Tensor, residual: Tensor | None, layer: Linear[Tensor], row_scales: Tensor) -> Tensor:
    rounded, scales = prepare(x, layer.norm, layer.weight.dtype)
    assert scales is not None
    product = torch._scaled_mm(
        rounded, layer.weight.T, scales, row_scales, out_dtype=x.dtype, use_fast_accum=True
    )
    return finish(product, layer, residual)


def _matvec_tiling(layer: Linear[Tensor]) -> matvec_triton.Tiling:
    """The tilings here and below are the best of a sweep on an H100, over Llama's shapes."""
    columns, dtype = packing.columns_of(layer), layer.weight.dtype
    if dtype == torch.int16:
        rows, block = 16 if columns <= 4096 else 8, 4096
    else:
        rows, block = 8 if dtype == torch.int8 and layer.norm else 4, 2048
    step = min(block, triton.next_power_of_2(columns))
    if columns % step and columns % step < step / 2:  # the last step would be mostly idle
        step //= 2
    return matvec_triton.Tiling(rows // (1 + layer.gated), max(step, 32), max(1, 4 * step // block))


def _matmul_tiling(layer: Linear[Tensor], tokens: int) -> matmul_triton.Tiling:
    block = min(max(triton.next_power_of_2(tokens), 16), 128)
    rows, warps, resident = {64: (64, 4, 2), 128: (128, 8, 1)}.get(block, (32, 2, 6))
    if block == 64 and len(layer.weight) >= 128 * launch.processors():
        rows = 128
    tiles = triton.cdiv(len(layer.weight), rows) * triton.cdiv(tokens, block)
    most = min(max(resident * launch.processors() // tiles, 1), 4)
    units = packing.columns_of(layer) // packing.unit_of(layer)
    splits = max(count for count in range(1, most + 1) if units % count == 0)
    return matmul_triton.Tiling(block, rows, splits, warps)
