"""Linear layers through cuBLAS, with the norm before it and the epilogue after it in Triton."""

from functools import partial

import torch
from torch import Tensor

from shardwright.kernels import packing
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import norm_quant, run_epilogue


def bind(layer: Linear[Tensor]) -> Bound:
    """Quantized weights are expanded to floats for the length of the call."""

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        weight = packing.expand(layer, x.dtype) if layer.format.is_quantized else layer.weight
        product = norm_quant(x, layer.norm)[0] @ weight.T
        del weight
        return run_epilogue(product, layer, residual)

    return run


def bind_int8(layer: Linear[Tensor]) -> Bound:
    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        x, token_scales = norm_quant(x, layer.norm, torch.int8)
        return run_epilogue(torch._int_mm(x, layer.weight.T), layer, residual, token_scales)

    return run


def bind_fp8(layer: Linear[Tensor]) -> Bound:
    """The product stays in float32, and the epilogue applies the scales."""
    one = layer.weight.new_ones((), dtype=torch.float32)

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        x, token_scales = norm_quant(x, layer.norm, torch.float8_e4m3fn)
        product = _scaled_mm(x, layer.weight.T, one, one, out_dtype=torch.float32)
        return run_epilogue(product, layer, residual, token_scales)

    return run


def bind_fp8_rowwise(layer: Linear[Tensor]) -> Bound:
    """The matmul applies the scales itself, which it does only for a bfloat16 output."""
    assert layer.scale is not None
    row_scales = layer.scale.float().T

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        x, token_scales = norm_quant(x, layer.norm, torch.float8_e4m3fn)
        assert token_scales is not None
        product = _scaled_mm(x, layer.weight.T, token_scales, row_scales, out_dtype=torch.bfloat16)
        return run_epilogue(product, layer, residual)

    return run


_scaled_mm = partial(torch._scaled_mm, use_fast_accum=True)
