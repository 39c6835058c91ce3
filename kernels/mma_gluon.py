"""A layer or a stack of experts for up to 16 tokens, at nearly the speed of one: W4A16, W8A16.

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

from shardwright.kernels import grouping, launch, packing
from shardwright.kernels.fragments_gluon import (
    as_floats,
    at_compile_time,
    byte_pair,
    fp4_pair,
    fp4_scales,
    fp4_sums,
    int4_pair,
    jit,
    powers_of_two,
    remove_offset,
    split_gate,
    store_tile,
    tile_rows,
)
from shardwright.kernels.grouping import BoundKernel, ExpertTiles, output_rows, read_tile
from shardwright.kernels.launch import Value, pdl_wait
from shardwright.kernels.operands import Gemm, Linear
from shardwright.kernels.rowwise_triton import norm_quant


class Tiling(NamedTuple):
    tokens: int
    rows: int
    warps: int


def tilings(gemm: Gemm, tokens: int) -> list[Tiling]:
    """Taller tiles read the input less often, and shorter ones spread better over the SMs."""
    if gemm.experts:
        return [_for_experts(gemm, tokens)]
    tokens = max(tokens, 8)
    if gemm.rows <= 16 * launch.num_sms():
        heights = [16, 32]
    elif gemm.rows <= 32 * launch.num_sms():
        heights = [32, 16]
    else:
        heights = [16 if tokens <= 8 else 32, 64]
    if tokens <= 8 and gemm.format.bits == 8:  # bandwidth bounds it, whatever the tile
        heights = heights[:1]
    found = [Tiling(tokens, rows, _warps(gemm, tokens, rows)) for rows in heights]
    if tokens <= 8 and gemm.format.element == "fp4":  # it has more work for each weight
        found = [Tiling(tokens, 32, max(_warps(gemm, tokens, 32), 4)), *found]
    return list(dict.fromkeys(found))


def _for_experts(gemm: Gemm, tokens: int) -> Tiling:
    """A warp needs several blocks to pay for the sum at its end. One token needs more warps."""
    blocks = triton.cdiv(gemm.columns, _block_k(gemm))
    if blocks > 16:
        return Tiling(8, 16, 8) if tokens == 1 else Tiling(tokens, 32, 4)
    return Tiling(max(tokens, 8), 32, 4 if tokens == 1 and blocks >= 8 else 2)


def _warps(gemm: Gemm, tokens: int, rows: int) -> int:
    """The most with which the SMs' registers hold all the programs at once."""
    warps_per_sm = {16: 32 if tokens <= 8 else 16, 32: 16, 64: 12}[rows]
    programs_per_sm = triton.cdiv(triton.cdiv(gemm.rows, rows), launch.num_sms())
    most = min(warps_per_sm // programs_per_sm, triton.cdiv(gemm.columns, _block_k(gemm)))
    return max((warps for warps in (4, 8, 16) if warps <= most), default=2)


def _block_k(gemm: Gemm) -> int:
    """A block of FP4 has several groups, and the last may be partial."""
    return 128 if gemm.format.element == "fp4" else gemm.block_k


def bind(layer: Linear[Tensor], *items: int) -> BoundKernel:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer) | {"BLOCK_K": _block_k(gemm)}
    row_tiles = triton.cdiv(gemm.matrix_rows, tiling.rows)

    def run(x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None = None) -> Tensor:
        step = grouping.step_arguments(x, residual, tiles, gemm.outputs)
        _mma[row_tiles, grouping.token_tiles(x, tiles, tiling.tokens)](
            X=norm_quant(x, layer.norm, launch_next_early=True)[0],
            TOKENS=tiling.tokens,
            ROWS=tiling.rows,
            WARPS=tiling.warps,
            num_warps=tiling.warps,
            **step,
            **arguments,
            **launch.pdl_options(),
        )
        out: Tensor = step["Out"]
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
def _load_groups(
    Values: Value, rows: Value, first: Value, K: gl.constexpr, GROUP: gl.constexpr,
    BLOCK_K: gl.constexpr, WARPS: gl.constexpr, PER_BLOCK: gl.constexpr,
) -> Value:  # fmt: skip
    """[warps, rows, PER_BLOCK]: the scales or zero points of the blocks from `first` on."""
    LAYOUT: gl.constexpr = rows.type.layout
    part = (first + _arange(WARPS, 0, LAYOUT)) * PER_BLOCK
    if PER_BLOCK > 1:
        part += _arange(PER_BLOCK, 2, LAYOUT)
    group = gl.minimum(part // (GROUP * PER_BLOCK // BLOCK_K), K // GROUP - 1)
    return gl.load(Values + rows * (K // GROUP) + group)


@jit
def _unpack(
    words: Value, scales: Value, ELEMENT: gl.constexpr, BLOCK_K: gl.constexpr, dtype: gl.constexpr
) -> Value:
    """[warps, rows, BLOCK_K]. int4 comes with its offset, and FP4 times its scales."""
    if ELEMENT == "int4_repacked":
        front = gl.join(int4_pair(words, 0, dtype), int4_pair(words, 1, dtype))
        back = gl.join(int4_pair(words, 2, dtype), int4_pair(words, 3, dtype))
        values = as_floats(gl.permute(gl.join(front, back), [0, 1, 4, 3, 2]), dtype)
    elif ELEMENT == "mxfp4" or ELEMENT == "nvfp4":
        scales = fp4_scales(packing.scale_values(scales, ELEMENT), dtype)
        for _ in gl.static_range(2):  # one for each of the two or four words that it covers
            if scales.shape[2] < words.shape[2]:
                doubled = gl.join(scales, scales)
                scales = gl.reshape(doubled, [words.shape[0], words.shape[1], 2 * scales.shape[2]])
        scales = gl.convert_layout(scales, words.type.layout, assert_trivial=True)
        even = gl.join(fp4_pair(words, scales, 0, dtype), fp4_pair(words, scales, 2, dtype))
        odd = gl.join(fp4_pair(words, scales, 1, dtype), fp4_pair(words, scales, 3, dtype))
        values = as_floats(gl.join(even, odd), dtype)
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
    X: Value, W: Value, Scale: Value, RowScale: Value, Zero: Value, Out: Value, Bias: Value,
    Residual: Value, Tiles: Value, Order: Value, tokens: Value, FAN_OUT: gl.constexpr,
    N: gl.constexpr, UP: gl.constexpr, K: gl.constexpr, ELEMENT: gl.constexpr, GROUP: gl.constexpr,
    BLOCK_K: gl.constexpr, ACTIVATION: gl.constexpr, CLAMP: gl.constexpr, GATED: gl.constexpr,
    TOKENS: gl.constexpr, ROWS: gl.constexpr, WARPS: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = X.dtype.element_ty
    INT4: gl.constexpr = ELEMENT == "int4_repacked"
    FP4: gl.constexpr = ELEMENT == "mxfp4" or ELEMENT == "nvfp4"
    PER_WORD: gl.constexpr = 8 if INT4 or FP4 else 4
    WORDS: gl.constexpr = BLOCK_K // PER_WORD
    RUN: gl.constexpr = min(WORDS // (4 if INT4 or FP4 else 8), 4)  # the words of one load
    # A dot product takes its terms in any order, so a thread's columns may be consecutive ones.
    K_WIDTH: gl.constexpr = RUN * (2 if INT4 else PER_WORD)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, K_WIDTH)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, K_WIDTH)
    PACKED: gl.constexpr = _word_layout(WARPS, ROWS, WORDS, RUN)
    # A block of FP4 has several scales, which multiply the words that each thread holds. Any other
    # block has one, which multiplies its sums, as they are far fewer than its weights.
    SCALES: gl.constexpr = BLOCK_K // GROUP if FP4 else 1
    SCALED: gl.constexpr = _word_layout(WARPS, ROWS, SCALES, RUN * SCALES // WORDS) if FP4 else SUMS

    tile = gl.program_id(0)
    expert, first, count = read_tile(Tiles, gl.program_id(1), tokens, TOKENS, GATED, USE_PDL)
    if Tiles is not None and count == 0:
        return
    rows = tile_rows(expert, tile, _arange(ROWS, 1, PACKED), N, UP, ROWS, GATED)
    word = _arange(WARPS, 0, PACKED) * WORDS + _arange(WORDS, 2, PACKED)
    weights = W.to(gl.pointer_type(gl.int32)) + rows.to(gl.int64) * (K // PER_WORD) + word
    if K % BLOCK_K == 0:  # one mask serves a whole block
        word = _arange(WARPS, 0, PACKED) * WORDS
    next_words = gl.load(weights, word < K // PER_WORD, other=0, eviction_policy="evict_first")
    if Scale is not None:
        scale_rows = tile_rows(expert, tile, _arange(ROWS, 1, SCALED), N, UP, ROWS, GATED)
        next_scale = _load_groups(Scale, scale_rows, 0, K, GROUP, BLOCK_K, WARPS, SCALES)
    if RowScale is not None:
        sum_rows = tile_rows(expert, tile, _arange(ROWS, 1, SUMS), N, UP, ROWS, GATED)
        row_scale = gl.load(RowScale + sum_rows)
    if Zero is not None:
        zero_rows = tile_rows(expert, tile, _arange(ROWS, 1, LEFT), N, UP, ROWS, GATED)
        next_zero = _load_groups(Zero, zero_rows, 0, K, GROUP, BLOCK_K, WARPS, 1)
    token = output_rows(Order, first, count, _arange(TOKENS, 2, RIGHT))
    pdl_wait(USE_PDL)

    column = _arange(WARPS, 0, RIGHT) * BLOCK_K + _arange(BLOCK_K, 1, RIGHT)
    inputs = X + token // FAN_OUT * K + column
    y = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, SUMS)
    for block in range(0, (K + BLOCK_K - 1) // BLOCK_K, WARPS):
        if K % (WARPS * BLOCK_K) == 0:
            x = gl.load(inputs + block * BLOCK_K)
        else:
            x = gl.load(inputs + block * BLOCK_K, block * BLOCK_K + column < K, other=0.0)
        ahead = block + WARPS
        words = next_words
        within = ahead * WORDS + word < K // PER_WORD
        next_words = gl.load(weights + ahead * WORDS, within, 0, eviction_policy="evict_first")
        scale = None
        zero = None
        if Scale is not None:
            scale = next_scale
            next_scale = _load_groups(Scale, scale_rows, ahead, K, GROUP, BLOCK_K, WARPS, SCALES)
        if Zero is not None:
            zero = next_zero
            next_zero = _load_groups(Zero, zero_rows, ahead, K, GROUP, BLOCK_K, WARPS, 1)
        w = _unpack(words, scale, ELEMENT, BLOCK_K, dtype)
        w = remove_offset(gl.convert_layout(w, LEFT, assert_trivial=True), zero, ELEMENT)
        if scale is None or FP4:
            y = mma_v2(w, x, y)
        else:
            y += mma_v2(w, x, gl.zeros_like(y)) * scale.to(gl.float32)
    if FP4:
        y = fp4_sums(y, dtype)
    if RowScale is not None:
        y *= row_scale.to(gl.float32)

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
    store_tile(
        y, up, expert, tile, Order, first, count, Out, Bias, Residual, N, UP, ACTIVATION, CLAMP,
        GATED,
    )  # fmt: skip
