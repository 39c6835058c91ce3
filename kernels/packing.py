"""Weights as the GPU kernels hold them, and the kernel that expands them for cuBLAS.

int4 is repacked at load. Within a block of B = `Gemm.block_k` columns, 16-bit word i holds the
columns i, i + B/4, i + B/2 and i + 3B/4. One mask then yields a run of consecutive columns, which
meets its inputs with no shuffling.
"""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.launch import Value, jit
from shardwright.kernels.operands import Linear
from shardwright.kernels.registry import FP8_CAPABILITY

_EXPANDED_VALUES = 4096  # by one program


def repack(layer: Linear[Tensor]) -> Linear[Tensor]:
    gemm = layer.gemm
    if layer.repacked or not gemm.is_repacked_on_gpu:
        return layer

    def repack_rows(block: Tensor) -> Tensor:
        values = torch.stack([block & 15, block >> 4], -1)
        quarters = values.view(len(block), -1, 4, gemm.block_k // 4).unbind(2)
        halves = quarters[0] | quarters[1] << 4, quarters[2] | quarters[3] << 4
        return torch.stack(halves, -1).view(len(block), -1)

    weight = torch.cat([repack_rows(block) for block in layer.weight.split(4096)])
    return replace(layer, weight=weight, repacked=True)


def layer_arguments(layer: Linear[Tensor]) -> dict[str, Any]:
    """What every matmul kernel is told about its layer."""
    gemm, clamp = layer.gemm, layer.clamp
    return _weight_arguments(layer) | {
        "Bias": layer.bias,
        "N": gemm.outputs,
        "UP": gemm.rows // 2,
        "ACTIVATION": layer.activation,
        "CLAMP": (float(clamp.limit), float(clamp.alpha)) if clamp else None,
        "GATED": layer.gated,
    }


def _weight_arguments(layer: Linear[Tensor]) -> dict[str, Any]:
    """ELEMENT says how to read W and Scale. RowScale can wait until a row has been summed."""
    gemm, weight = layer.gemm, layer.weight
    scale, row_scale = layer.scale, layer.global_scale
    element: str = layer.format.element
    if layer.repacked:
        weight = weight.view(torch.int16)
        element = "int4_repacked"
    elif element == "fp8" and launch.capability() < FP8_CAPABILITY:
        weight = weight.view(torch.int8)
        element = "fp8_bits"
    if element == "fp4":
        assert scale is not None
        element, scale = layer.format.name, scale.view(torch.uint8)
    elif gemm.group_size == gemm.columns:
        scale, row_scale = None, scale
    return {
        "W": weight,
        "Scale": scale,
        "RowScale": row_scale,
        "Zero": layer.zero,
        "K": gemm.columns,
        "ELEMENT": element,
        "GROUP": gemm.group_size,
        "BLOCK_K": gemm.block_k,
    }


def expand(layer: Linear[Tensor], dtype: torch.dtype) -> Tensor:
    """The dequantized weight."""
    gemm = layer.gemm
    out = layer.weight.new_empty(gemm.rows, gemm.columns, dtype=dtype)
    _expand[triton.cdiv(out.numel(), _EXPANDED_VALUES),](
        Out=out,
        TOTAL_BLOCKS=out.numel() // gemm.block_k,
        BLOCKS=_EXPANDED_VALUES // gemm.block_k,
        **_weight_arguments(layer),
    )
    return out


@jit
def convert(w: Value, ELEMENT: tl.constexpr, dtype: tl.constexpr) -> Value:
    """Elements of a byte or more, as `dtype`."""
    if ELEMENT == "fp8_bits":  # moved into a half's bits, whose exponent's bias is 8 more
        w = ((w.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    return w.to(dtype)


@jit
def scale_values(scales: Value, ELEMENT: tl.constexpr) -> Value:
    """Those of FP4 come as bytes, and become float32."""
    if ELEMENT == "mxfp4":
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif ELEMENT == "nvfp4":
        scales = convert(scales, "fp8_bits", tl.float32)
    return scales


@jit
def fp4_bits(codes: Value, dtype: tl.constexpr) -> Value:
    """Two e2m1 codes, at bits 0 and 16, as the bits of two 16-bit floats.

    A code's sign goes to the float's, and its other bits to where exponent and mantissa meet. That
    leaves the values too small by the difference of the biases: 2**126 in bfloat16, else 2**14.
    """
    if dtype == tl.bfloat16:
        return (codes * 0x1040) & ~0x7E3F7E3F
    else:
        return (codes << 12 | codes << 9) & ~0x71FF71FF


@jit
def unpack_bytes(packed: Value, ELEMENT: tl.constexpr, dtype: tl.constexpr) -> Value:
    """[rows, bytes] of int4 or FP4 as stored, as [rows, 2 * bytes] of `dtype`."""
    codes = (packed.to(tl.int32) * 0x1001) & 0x000F000F
    if ELEMENT == "int4":
        values = tl.interleave(codes & 15, codes >> 16) - 8
    else:
        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        bits = fp4_bits(codes, half)
        values = tl.interleave(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(half, bitcast=True)
        values *= 2.0**126 if half == tl.bfloat16 else 2.0**14
    return values.to(dtype)


@jit
def _expand(
    W: Value, Scale: Value, RowScale: Value, Zero: Value, Out: Value, K: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, TOTAL_BLOCKS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Rows hold whole groups and groups whole blocks, so the matrix is one run of blocks."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    mask = block < TOTAL_BLOCKS
    group = block // (GROUP // BLOCK_K)
    scale = 1.0
    if Scale is not None:
        scale *= scale_values(tl.load(Scale + group, mask), ELEMENT).to(tl.float32)
    if RowScale is not None:
        scale *= tl.load(RowScale + block // (K // BLOCK_K), mask).to(tl.float32)
    zero = 0.0 if Zero is None else tl.load(Zero + group, mask).to(tl.float32)
    if ELEMENT == "int4_repacked":
        WORDS: tl.constexpr = BLOCK_K // 4
        word = tl.arange(0, WORDS)[None, :]
        words = tl.load(W + block * WORDS + word, mask).to(tl.int32)
        for quarter in tl.static_range(4):
            # Through a float's low bits, as the converter is slow.
            biased = ((words >> 4 * quarter) & 15 | 0x4B000000).to(tl.float32, bitcast=True)
            values = biased - (zero + 2.0**23 + 8)
            tl.store(Out + block * BLOCK_K + quarter * WORDS + word, values * scale, mask)
    else:
        # Runs of 8 give each thread one 16-byte store.
        index = block * BLOCK_K + tl.max_contiguous(tl.arange(0, BLOCK_K), min(BLOCK_K, 8))[None, :]
        if ELEMENT == "int4":
            values = (((tl.load(W + index // 2, mask) >> index % 2 * 4) & 15) - 8).to(tl.float32)
        elif ELEMENT == "mxfp4" or ELEMENT == "nvfp4":
            byte = tl.max_contiguous(tl.arange(0, BLOCK_K // 2), min(BLOCK_K // 2, 4))[None, :]
            packed = tl.load(W + block * (BLOCK_K // 2) + byte, mask)
            values = unpack_bytes(packed, ELEMENT, tl.float32)
        else:
            values = convert(tl.load(W + index, mask), ELEMENT, tl.float32)
        tl.store(Out + index, (values - zero) * scale, mask)
