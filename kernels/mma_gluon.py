"""A linear layer for 2 to 16 tokens, at nearly the speed of one: W4A16 or W8A16.

A program owns a few rows for all their columns, and its warps take turns at blocks of columns.
That split-K inside a program needs no atomics and no second pass. Weights go from global memory
straight into mma.sync fragments in 16-byte loads, and the first are loaded before the PDL wait.
Tensors are [warps, rows, columns], [warps, columns, tokens] and [warps, rows, tokens].
"""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from shardwright.kernels import launch, packing
from shardwright.kernels.fragments_gluon import (
    as_floats,
    at_compile_time,
    byte_pair,
    int4_pair,
    jit,
    powers_of_two,
    remove_offset,
    split_gate,
    store_tile,
    tile_rows,
)
from shardwright.kernels.launch import Value, pdl_wait
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Gemm, Linear
from shardwright.kernels.rowwise_triton import norm_quant


class Tiling(NamedTuple):
    tokens: int
    rows: int
    warps: int


def tilings(gemm: Gemm, tokens: int) -> list[Tiling]:
    """Taller tiles read the input less often, and shorter ones spread better over the SMs."""
    if gemm.rows <= 16 * launch.num_sms():
        heights = [16, 32]
    elif gemm.rows <= 32 * launch.num_sms():
        heights = [32, 16]
    else:
        heights = [16 if tokens <= 8 else 32, 64]
    if tokens <= 8 and gemm.format.element != "int4":  # bandwidth bounds it, whatever the tile
        heights = heights[:1]
    return [Tiling(tokens, rows, _warps(gemm, tokens, rows)) for rows in heights]


def _warps(gemm: Gemm, tokens: int, rows: int) -> int:
    """The most with which the SMs' registers hold all the programs at once."""
    warps_per_sm = {16: 32 if tokens <= 8 else 16, 32: 16, 64: 12}[rows]
    programs_per_sm = triton.cdiv(triton.cdiv(gemm.rows, rows), launch.num_sms())
    most = min(warps_per_sm // programs_per_sm, gemm.columns // gemm.block_k)
    return max((warps for warps in (4, 8, 16) if warps <= most), default=2)


def bind(layer: Linear[Tensor], *items: int) -> Bound:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer)

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        out = x.new_empty(len(x), gemm.outputs)
        _mma[triton.cdiv(gemm.rows, tiling.rows),](
            X=norm_quant(x, layer.norm, launch_next_early=True)[0],
            Out=out,
            Residual=residual,
            tokens=len(x),
            TOKENS=tiling.tokens,
            ROWS=tiling.rows,
            WARPS=tiling.warps,
            num_warps=tiling.warps,
            **arguments,
            **launch.pdl_options(),
        )
        return out

    return run


@at_compile_time
def _word_layout(warps: int, rows: int, words: int, run: int) -> Value:
    """The left fragment's layout, over 32-bit words: four threads share a row, in runs of words."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 0, word] for word in powers_of_two(1, run)]
        + [[0, 0, word] for word in powers_of_two(4 * run, words)]
        + [[0, row, 0] for row in powers_of_two(8, rows)],
        lane_bases=[[0, 0, run], [0, 0, 2 * run], [0, 1, 0], [0, 2, 0], [0, 4, 0]],
        warp_bases=[[warp, 0, 0] for warp in powers_of_two(1, warps)],
        block_bases=[],
        shape=[warps, rows, words],
    )


@jit
def _arange(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    """Along one of three axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(0, LAYOUT)))[None, :][None, :, :]


@jit
def _load_group(
    Values: Value, first: Value, N: gl.constexpr, K: gl.constexpr, GROUP: gl.constexpr,
    BLOCK_K: gl.constexpr, GATED: gl.constexpr, ROWS: gl.constexpr, WARPS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> Value:  # fmt: skip
    """[warps, rows, 1]: the scales or zero points of the blocks from `first` on."""
    rows = tile_rows(gl.program_id(0), _arange(ROWS, 1, LAYOUT), N, ROWS, GATED)
    block = gl.minimum(first + _arange(WARPS, 0, LAYOUT), K // BLOCK_K - 1)
    return gl.load(Values + rows * (K // GROUP) + block // (GROUP // BLOCK_K))


@jit
def _unpack(
    words: Value, ELEMENT: gl.constexpr, BLOCK_K: gl.constexpr, dtype: gl.constexpr
) -> Value:
    """[warps, rows, BLOCK_K]. int4 comes with its offset."""
    if ELEMENT == "int4_repacked":
        front = gl.join(int4_pair(words, 0, dtype), int4_pair(words, 1, dtype))
        back = gl.join(int4_pair(words, 2, dtype), int4_pair(words, 3, dtype))
        values = as_floats(gl.permute(gl.join(front, back), [0, 1, 4, 3, 2]), dtype)
    else:
        pairs = gl.join(byte_pair(words, 0, ELEMENT, dtype), byte_pair(words, 1, ELEMENT, dtype))
        values = gl.permute(pairs, [0, 1, 2, 4, 3])
    return gl.reshape(values, [words.shape[0], words.shape[1], BLOCK_K])


@jit
def _sum_warps(y: Value, WARPS: gl.constexpr, LAYOUT: gl.constexpr) -> Value:
    """Through shared memory, into threads that each hold all the warps' parts of an output."""
    parts = gl.reshape(y, [WARPS, y.shape[0] // WARPS, y.shape[1]])
    return gl.sum(gl.convert_layout(parts, LAYOUT), 0)


@jit(do_not_specialize=["tokens"])
def _mma(
    X: Value, W: Value, Scale: Value, Zero: Value, Out: Value, Bias: Value, Residual: Value,
    tokens: Value, N: gl.constexpr, K: gl.constexpr, ELEMENT: gl.constexpr, GROUP: gl.constexpr,
    BLOCK_K: gl.constexpr, ACTIVATION: gl.constexpr, GATED: gl.constexpr, TOKENS: gl.constexpr,
    ROWS: gl.constexpr, WARPS: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = X.dtype.element_ty
    INT4: gl.constexpr = ELEMENT == "int4_repacked"
    PER_WORD: gl.constexpr = 8 if INT4 else 4
    WORDS: gl.constexpr = BLOCK_K // PER_WORD
    BLOCKS: gl.constexpr = K // BLOCK_K
    RUN: gl.constexpr = min(WORDS // (4 if INT4 else 8), 4)  # the words of one load
    # A dot product takes its terms in any order, so a thread's columns may be consecutive ones.
    K_WIDTH: gl.constexpr = RUN * (2 if INT4 else PER_WORD)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, K_WIDTH)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, K_WIDTH)
    PACKED: gl.constexpr = _word_layout(WARPS, ROWS, WORDS, RUN)

    rows = tile_rows(gl.program_id(0), _arange(ROWS, 1, PACKED), N, ROWS, GATED)
    block = _arange(WARPS, 0, PACKED)
    weights = W.to(gl.pointer_type(gl.int32)) + rows.to(gl.int64) * (K // PER_WORD)
    weights += block * WORDS + _arange(WORDS, 2, PACKED)
    next_words = gl.load(weights, block < BLOCKS, other=0, eviction_policy="evict_first")
    next_scale = _load_group(Scale, 0, N, K, GROUP, BLOCK_K, GATED, ROWS, WARPS, SUMS)
    if Zero is not None:
        next_zero = _load_group(Zero, 0, N, K, GROUP, BLOCK_K, GATED, ROWS, WARPS, LEFT)
    pdl_wait(USE_PDL)

    column = _arange(WARPS, 0, RIGHT) * BLOCK_K + _arange(BLOCK_K, 1, RIGHT)
    inputs = X + gl.minimum(_arange(TOKENS, 2, RIGHT), tokens - 1) * K + column
    y = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, SUMS)
    for first in range(0, BLOCKS, WARPS):
        if BLOCKS % WARPS == 0:
            x = gl.load(inputs + first * BLOCK_K)
        else:
            x = gl.load(inputs + first * BLOCK_K, first * BLOCK_K + column < K, other=0.0)
        ahead = first + WARPS
        words = next_words
        next_words = gl.load(
            weights + ahead * WORDS, ahead + block < BLOCKS, other=0, eviction_policy="evict_first"
        )
        if GROUP < K:
            scale = next_scale
            next_scale = _load_group(Scale, ahead, N, K, GROUP, BLOCK_K, GATED, ROWS, WARPS, SUMS)
        zero = None
        if Zero is not None:
            zero = next_zero
            next_zero = _load_group(Zero, ahead, N, K, GROUP, BLOCK_K, GATED, ROWS, WARPS, LEFT)
        w = gl.convert_layout(_unpack(words, ELEMENT, BLOCK_K, dtype), LEFT, assert_trivial=True)
        w = remove_offset(w, zero, ELEMENT)
        if GROUP < K:  # a block has far fewer sums to scale than weights
            y += mma_v2(w, x, gl.zeros_like(y)) * scale.to(gl.float32)
        else:
            y = mma_v2(w, x, y)
    if GROUP == K:
        y *= next_scale.to(gl.float32)

    TOKEN_WARPS: gl.constexpr = min(WARPS, TOKENS // 4)
    PARTS: gl.constexpr = gl.BlockedLayout(
        [WARPS, 1, 1], [1, 8, 4], [1, WARPS // TOKEN_WARPS, TOKEN_WARPS], [1, 2, 0]
    )
    y = gl.reshape(y, [WARPS * ROWS, TOKENS])
    if GATED:
        y, up = split_gate(y)
        y = _sum_warps(y, WARPS, PARTS)
        up = _sum_warps(up, WARPS, PARTS)
    else:
        y = _sum_warps(y, WARPS, PARTS)
        up = y
    store_tile(y, up, gl.program_id(0), 0, tokens, Out, Bias, Residual, N, ACTIVATION, GATED)
