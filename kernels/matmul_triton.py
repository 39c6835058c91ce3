"""A linear layer for up to a few hundred tokens: W4A16, W8A16, W8A8 or 16-bit floats.

The weights are the left operand, so that they are unpacked in registers and never stored again.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, packing
from shardwright.kernels.launch import Value, arrives_last, jit, pdl_wait
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import epilogue, norm_quant

_MOST_TILES = 1 << 14
_TO_BFLOAT16 = tl.constexpr(
    tuple(
        f"{{ .reg .b32 t, c; shr.u32 t, $1, {shift}; lop3.b32 t, t, 0x000f000f, 0x43004300, 0xea; "
        "mov.b32 c, 0x43084308; sub.bf16x2 $0, t, c; }"
        for shift in (0, 4, 8, 12)
    )
)


class Tiling(NamedTuple):
    tokens: int
    rows: int
    splits: int
    """Split-K: the programs that share a tile's columns. Narrow layers need it to fill the GPU."""
    warps: int
    stages: int

    def grid(self, tokens: int, rows: int) -> tuple[int, int, int]:
        return triton.cdiv(tokens, self.tokens), triton.cdiv(rows, self.rows), self.splits

    def arguments(self, grid: tuple[int, int, int], device: torch.device) -> dict[str, Any]:
        """For one launch, with the buffers of split-K."""
        parts = counters = None
        if self.splits > 1:
            parts = torch.empty(*grid, self.rows, self.tokens, dtype=torch.float32, device=device)
            counters = _counters(device)
        return {
            "Parts": parts,
            "Counters": counters,
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "SPLITS": self.splits,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def bind(layer: Linear[Tensor], *items: int, quantize_to: torch.dtype | None = None) -> Bound:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer)

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        out = x.new_empty(len(x), gemm.outputs)
        x, token_scales = norm_quant(x, layer.norm, quantize_to)
        grid = tiling.grid(len(x), gemm.rows)
        _matmul[grid](
            X=x,
            TokenScales=token_scales,
            Out=out,
            Residual=residual,
            tokens=len(x),
            **tiling.arguments(grid, x.device),
            **arguments,
            **launch.pdl_options(),
        )
        return out

    return run


def bind_w8a8(layer: Linear[Tensor], *items: int) -> Bound:
    return bind(layer, *items, quantize_to=getattr(torch, layer.format.storage))


@cache
def _counters(device: torch.device) -> Tensor:
    return torch.zeros(_MOST_TILES, dtype=torch.int32, device=device)


@jit
def _nibbles(
    words: Value, QUARTER: tl.constexpr, dtype: tl.constexpr, NATIVE: tl.constexpr,
) -> Value:  # fmt: skip
    """One quarter's values. OR-ed into a float's last bits, they need no converter."""
    if NATIVE and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(
            _TO_BFLOAT16[QUARTER],
            "=r,r", [words], tl.bfloat16, True, 2,
        )  # fmt: skip
    else:
        values = (
            (((words >> 4 * QUARTER) & 15) | 0x6400).to(tl.float16, bitcast=True) - 1032.0
        ).to(dtype)
    return values


@jit(do_not_specialize=["tokens"])
def _matmul(
    X: Value, TokenScales: Value, W: Value, Scale: Value, Zero: Value, Out: Value, Bias: Value,
    Residual: Value, Parts: Value, Counters: Value, tokens: Value, N: tl.constexpr,
    K: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    FEATURES: tl.constexpr = ROWS // 2 if GATED else ROWS
    INT4: tl.constexpr = ELEMENT == "int4_repacked"
    STRIDE: tl.constexpr = K // 4 if INT4 else K
    SHARE: tl.constexpr = K // SPLITS
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[None, :]
    rows = tl.arange(0, ROWS)
    rows = (
        tl.minimum(tl.program_id(1) * FEATURES + rows % FEATURES, N - 1) + rows // FEATURES * N
    ).to(tl.int64)
    first = tl.program_id(2) * SHARE
    weights = W + rows * STRIDE + tl.program_id(2) * (STRIDE // SPLITS)
    pdl_wait(USE_PDL)

    inputs, mask = X + token * K + first, token < tokens
    y = tl.zeros([ROWS, TOKENS], tl.int32 if X.dtype.element_ty == tl.int8 else tl.float32)
    for unit in range(SHARE // BLOCK_K):
        group = rows * (K // GROUP) + (first + unit * BLOCK_K) // GROUP
        if GROUP < K:
            scales = tl.load(Scale + group)[:, None]
        if Zero is not None:
            zeros = tl.load(Zero + group)[:, None]
        if INT4:
            k = tl.arange(0, BLOCK_K // 4)
            words = tl.load(weights[:, None] + unit * (BLOCK_K // 4) + k[None, :])
            for quarter in tl.static_range(4):
                w = _nibbles(words, quarter, X.dtype.element_ty, USE_PDL)
                if Zero is not None:
                    w -= zeros
                x = tl.load(
                    inputs + unit * BLOCK_K + quarter * (BLOCK_K // 4) + k[:, None], mask, other=0.0
                )
                y = tl.dot(w * scales if GROUP < K else w, x, y)
        else:
            k = unit * BLOCK_K + tl.arange(0, BLOCK_K)
            w = packing.convert(tl.load(weights[:, None] + k[None, :]), ELEMENT, X.dtype.element_ty)
            if Zero is not None:
                w -= zeros
            x = tl.load(inputs + k[:, None], mask, other=0.0)
            y = tl.dot(w * scales if GROUP < K else w, x, y, out_dtype=y.dtype)
    y = y.to(tl.float32)
    if TokenScales is not None:
        y *= tl.load(TokenScales + token, mask, other=0.0)
    if Scale is not None and GROUP == K:
        y *= tl.load(Scale + rows)[:, None]

    if SPLITS > 1:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        parts = (
            Parts
            + tile * SPLITS * ROWS * TOKENS
            + tl.arange(0, ROWS)[:, None]
            + tl.arange(0, TOKENS)[None, :] * ROWS
        )
        tl.store(parts + tl.program_id(2) * ROWS * TOKENS, y, mask)
        if not arrives_last(Counters + tile, SPLITS):
            return
        y = tl.zeros_like(y)
        for split in tl.static_range(SPLITS):
            y += tl.load(parts + split * ROWS * TOKENS, mask, other=0.0, cache_modifier=".cg")
    up = y
    if GATED:
        y, up = tl.split(tl.permute(tl.reshape(y, [2, FEATURES, TOKENS]), [1, 2, 0]))
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[:, None]
    mask &= features < N
    epilogue(y, up, features, token * N + features, mask, Out, Bias, Residual, N, ACTIVATION, GATED)
