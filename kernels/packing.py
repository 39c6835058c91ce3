"""Weights as the GPU kernels hold them, and the kernel that expands them for a vendor's matmul.

int4 is rearranged when it is loaded. Within a unit of U columns, 16-bit word i holds the columns
i, i + U/4, i + U/2 and i + 3U/4. One mask then yields a run of consecutive columns, which
meets its inputs with no shuffling.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels.launch import Value, jit
from shardwright.kernels.operands import Linear


def columns_of(layer: Linear[Tensor]) -> int:
    return layer.weight.shape[1] * {torch.uint8: 2, torch.int16: 4}.get(layer.weight.dtype, 1)


def group_of(layer: Linear[Tensor]) -> int:
    return columns_of(layer) // (1 if layer.scale is None else layer.scale.shape[1])


def unit_of(layer: Linear[Tensor]) -> int:
    """A power of two of columns that always share a scale."""
    return math.gcd(group_of(layer), 128)


def rearrange_int4(weight: Tensor, unit: int) -> Tensor:
    def rows(block: Tensor) -> Tensor:
        quarters = (
            torch.stack([block & 15, block >> 4], -1).view(len(block), -1, 4, unit // 4).unbind(2)
        )
        halves = quarters[0] | quarters[1] << 4, quarters[2] | quarters[3] << 4
        return torch.stack(halves, -1).view(len(block), -1).view(torch.int16)

    return torch.cat([rows(block) for block in weight.split(4096)])


def expand(layer: Linear[Tensor], dtype: torch.dtype) -> Tensor:
    rows, columns = len(layer.weight), columns_of(layer)
    out = torch.empty(rows, columns, dtype=dtype, device=layer.weight.device)
    _expand[triton.cdiv(rows, 8), triton.cdiv(columns, 512)](
        layer.weight, layer.scale, layer.zero, out, rows, columns,
        group_of(layer), unit_of(layer), 8, 512,
    )  # fmt: skip
    return out


@jit
def _expand(
    W: Value, Scale: Value, Zero: Value, Out: Value, N: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < N) & (k < K)
    if W.dtype.element_ty == tl.int16:
        words = tl.load(W + row * (K // 4) + k // UNIT * (UNIT // 4) + k % (UNIT // 4), mask)
        values = ((words >> (k % UNIT // (UNIT // 4) * 4)) & 15) - 8
    elif W.dtype.element_ty == tl.uint8:  # int4 in groups too narrow to rearrange
        values = ((tl.load(W + row * (K // 2) + k // 2, mask) >> (k % 2 * 4)) & 15) - 8
    else:
        values = tl.load(W + row * K + k, mask)
    group, values = row * (K // GROUP) + k // GROUP, values.to(tl.float32)
    if Zero is not None:
        values -= tl.load(Zero + group, mask)
    tl.store(Out + row * K + k, values * tl.load(Scale + group, mask), mask)
