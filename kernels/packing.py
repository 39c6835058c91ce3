"""Weights as the GPU kernels hold them, and the kernel that expands them for cuBLAS.

int4 is repacked at load. Within a block of B = `Gemm.block_k` columns, 16-bit word i holds the
columns i, i + B/4, i + B/2 and i + 3B/4. One mask then yields a run of consecutive columns, which
meets its inputs with no shuffling.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.launch import Value, jit
from shardwright.kernels.operands import Linear
from shardwright.kernels.registry import FP8_CAPABILITY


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


def kernel_weight(layer: Linear[Tensor]) -> tuple[Tensor, str]:
    """The weight as a Triton kernel takes it, and the ELEMENT that says how to read it."""
    if layer.repacked:
        return layer.weight.view(torch.int16), "int4_repacked"
    if layer.format.element == "fp8" and launch.capability() < FP8_CAPABILITY:
        return layer.weight.view(torch.int8), "fp8_bits"
    return layer.weight, layer.format.element


def expand(layer: Linear[Tensor], dtype: torch.dtype) -> Tensor:
    """The dequantized weight."""
    gemm = layer.gemm
    weight, element = kernel_weight(layer)
    out = weight.new_empty(gemm.rows, gemm.columns, dtype=dtype)
    rows, columns = 8, 512
    _expand[triton.cdiv(gemm.rows, rows), triton.cdiv(gemm.columns, columns)](
        W=weight,
        Scale=layer.scale,
        Zero=layer.zero,
        Out=out,
        N=gemm.rows,
        K=gemm.columns,
        ELEMENT=element,
        GROUP=gemm.group_size,
        BLOCK_K=gemm.block_k,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@jit
def convert(w: Value, ELEMENT: tl.constexpr, dtype: tl.constexpr) -> Value:
    """Elements of a byte or more, as `dtype`."""
    if ELEMENT == "fp8_bits":  # moved into a half's bits, whose exponent's bias is 8 more
        w = ((w.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256.0
    return w.to(dtype)


@jit
def _expand(
    W: Value, Scale: Value, Zero: Value, Out: Value, N: tl.constexpr, K: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < N) & (k < K)
    if ELEMENT == "int4_repacked":
        WORDS: tl.constexpr = BLOCK_K // 4
        words = tl.load(W + row * (K // 4) + k // BLOCK_K * WORDS + k % WORDS, mask)
        values = (((words >> (k % BLOCK_K // WORDS * 4)) & 15) - 8).to(tl.float32)
    elif ELEMENT == "int4":
        pairs = tl.load(W + row * (K // 2) + k // 2, mask)
        values = (((pairs >> (k % 2 * 4)) & 15) - 8).to(tl.float32)
    else:
        values = convert(tl.load(W + row * K + k, mask), ELEMENT, tl.float32)
    group = row * (K // GROUP) + k // GROUP
    if Zero is not None:
        values -= tl.load(Zero + group, mask)
    tl.store(Out + row * K + k, values * tl.load(Scale + group, mask), mask)
