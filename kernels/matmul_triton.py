"""A layer for up to a few hundred tokens, or a stack of experts: W4A16, W8A16, W8A8 or floats.

The weights are the left operand, so that they are unpacked in registers and never stored again.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import grouping, launch, packing
from shardwright.kernels.grouping import BoundKernel, ExpertTiles, output_rows, read_tile
from shardwright.kernels.launch import Value, arrives_last, jit, pdl_wait
from shardwright.kernels.operands import Gemm, Linear
from shardwright.kernels.rowwise_triton import epilogue, norm_quant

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

    def grid(self, x: Tensor, tiles: ExpertTiles | None, gemm: Gemm) -> tuple[int, int, int]:
        """As `program_tiles` reads it."""
        token_tiles = grouping.token_tiles(x, tiles, self.tokens)
        row_tiles = triton.cdiv(gemm.matrix_rows, self.rows)
        if tiles:
            return row_tiles, token_tiles, self.splits
        return token_tiles, row_tiles, self.splits

    def arguments(self, grid: tuple[int, int, int], device: torch.device) -> dict[str, Any]:
        """For one launch, with the buffers of split-K."""
        parts = counters = None
        if self.splits > 1:
            parts = torch.empty(*grid, self.rows, self.tokens, dtype=torch.float32, device=device)
            counters = launch.counters(device)
        return {
            "Parts": parts,
            "Counters": counters,
            "TOKENS": self.tokens,
            "ROWS": self.rows,
            "SPLITS": self.splits,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def bind(layer: Linear[Tensor], *items: int, quantize_to: torch.dtype | None = None) -> BoundKernel:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer)

    def run(x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None = None) -> Tensor:
        step = grouping.step_arguments(x, residual, tiles, gemm.outputs)
        x, token_scales = norm_quant(x, layer.norm, quantize_to)
        grid = tiling.grid(x, tiles, gemm)
        _matmul[grid](
            X=x,
            TokenScales=token_scales,
            TILE_K=gemm.tile_k,
            **tiling.arguments(grid, x.device),
            **step,
            **arguments,
            **launch.pdl_options(),
        )
        out: Tensor = step["Out"]
        return out

    return run


def bind_w8a8(layer: Linear[Tensor], *items: int) -> BoundKernel:
    return bind(layer, *items, quantize_to=getattr(torch, layer.format.storage))


@jit
def program_tiles(Tiles: Value) -> Value:
    """This program's tile of tokens and its tile of rows.

    Neighbours run together and share through the L2 cache. In a dense layer they share weights. The
    pairs of all experts are too many for that cache, so there they share inputs.
    """
    if Tiles is None:
        return tl.program_id(0), tl.program_id(1)
    else:
        return tl.program_id(1), tl.program_id(0)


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


@jit
def _load_groups(
    Values: Value, rows: Value, start: Value, K: tl.constexpr, ELEMENT: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, dtype: tl.constexpr,
) -> Value:  # fmt: skip
    """The scales or zero points of the columns from `start` on: [rows, TILE_K], or [rows, 1]."""
    Values += rows * (K // GROUP)
    if BLOCK_K >= TILE_K:
        values = tl.load(Values + start // GROUP)[:, None]
    else:
        BLOCKS: tl.constexpr = TILE_K // BLOCK_K
        group = tl.minimum((start + BLOCK_K * tl.arange(0, BLOCKS)) // GROUP, K // GROUP - 1)
        values = tl.load(Values[:, None] + group[None, :])
    if ELEMENT == "mxfp4" or ELEMENT == "nvfp4":
        values = packing.scale_values(values, ELEMENT).to(dtype)
    if BLOCK_K < TILE_K:
        values = tl.broadcast_to(values[:, :, None], [rows.shape[0], BLOCKS, BLOCK_K])
        values = tl.reshape(values, [rows.shape[0], TILE_K])
    return values


@jit
def _load_elements(
    W: Value, rows: Value, start: Value, K: tl.constexpr, ELEMENT: tl.constexpr,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, dtype: tl.constexpr,
) -> Value:  # fmt: skip
    """[rows, TILE_K] from column `start` on, before their scales. Past K they are finite."""
    NIBBLES: tl.constexpr = W.dtype.element_ty == tl.uint8
    PER_ITEM: tl.constexpr = 4 if ELEMENT == "int4_repacked" else 2 if NIBBLES else 1
    item = tl.multiple_of(start // PER_ITEM, TILE_K // PER_ITEM)
    item += tl.arange(0, TILE_K // PER_ITEM)[None, :]
    pointers = W + rows[:, None] * (K // PER_ITEM) + item
    if K % TILE_K == 0:
        items = tl.load(pointers)
    else:
        items = tl.load(pointers, item < K // PER_ITEM, other=0.0)
    if ELEMENT == "int4_repacked":
        words = tl.reshape(items, [rows.shape[0], TILE_K // BLOCK_K, 1, BLOCK_K // 4])
        quarters = words >> 4 * tl.arange(0, 4).to(tl.int16)[None, None, :, None]
        return _nibbles(tl.reshape(quarters, [rows.shape[0], TILE_K]), 0, dtype, False)
    elif NIBBLES:
        return packing.unpack_bytes(items, ELEMENT, dtype)
    else:
        return packing.convert(items, ELEMENT, dtype)


@jit(do_not_specialize=["tokens"])
def _matmul(
    X: Value, TokenScales: Value, W: Value, Scale: Value, RowScale: Value, Zero: Value, Out: Value,
    Bias: Value, Residual: Value, Tiles: Value, Order: Value, Parts: Value, Counters: Value,
    tokens: Value, FAN_OUT: tl.constexpr, N: tl.constexpr, UP: tl.constexpr, K: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr,
    ACTIVATION: tl.constexpr, CLAMP: tl.constexpr, GATED: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = X.dtype.element_ty
    FEATURES: tl.constexpr = ROWS // 2 if GATED else ROWS
    STEPS: tl.constexpr = (K + TILE_K - 1) // TILE_K // SPLITS
    token_tile, row_tile = program_tiles(Tiles)
    expert, first, count = read_tile(Tiles, token_tile, tokens, TOKENS, GATED, USE_PDL)
    if Tiles is not None and count == 0:
        return
    place = tl.arange(0, TOKENS)[None, :]
    token, mask = output_rows(Order, first, count, place), place < count
    rows = tl.arange(0, ROWS)
    rows = tl.minimum(row_tile * FEATURES + rows % FEATURES, N - 1) + rows // FEATURES * UP
    rows = (expert * N + rows).to(tl.int64)
    pdl_wait(USE_PDL)

    inputs = X + token // FAN_OUT * K
    y = tl.zeros([ROWS, TOKENS], tl.int32 if dtype == tl.int8 else tl.float32)
    for step in range(STEPS):
        start = (tl.program_id(2) * STEPS + step) * TILE_K
        if Scale is not None:
            scales = _load_groups(Scale, rows, start, K, ELEMENT, GROUP, BLOCK_K, TILE_K, dtype)
        if Zero is not None:
            zeros = _load_groups(Zero, rows, start, K, ELEMENT, GROUP, BLOCK_K, TILE_K, dtype)
        if ELEMENT == "int4_repacked" and BLOCK_K == TILE_K:
            k = tl.arange(0, TILE_K // 4)
            word = tl.multiple_of(start // 4, TILE_K // 4) + k[None, :]
            words = tl.load(W + rows[:, None] * (K // 4) + word)
            for quarter in tl.static_range(4):
                w = _nibbles(words, quarter, dtype, USE_PDL)
                if Zero is not None:
                    w -= zeros
                x = tl.load(inputs + start + quarter * (TILE_K // 4) + k[:, None], mask, other=0.0)
                y = tl.dot(w if Scale is None else (w * scales).to(dtype), x, y)
        else:
            w = _load_elements(W, rows, start, K, ELEMENT, BLOCK_K, TILE_K, dtype)
            if Zero is not None:
                w -= zeros
            if Scale is not None:
                w = (w * scales).to(dtype)
            k = start + tl.arange(0, TILE_K)[:, None]
            x = tl.load(inputs + k, mask if K % TILE_K == 0 else mask & (k < K), other=0.0)
            y = tl.dot(w, x, y, input_precision="ieee", out_dtype=y.dtype)
    y = y.to(tl.float32)
    if TokenScales is not None:
        y *= tl.load(TokenScales + token // FAN_OUT)
    if RowScale is not None:
        y *= tl.load(RowScale + rows)[:, None]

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
    features = row_tile * FEATURES + tl.arange(0, FEATURES)[:, None]
    mask &= features < N
    epilogue(
        y, up, expert, features, token, mask, Out, Bias, Residual, N, UP, ACTIVATION, CLAMP, GATED
    )
