"""A linear layer for one token (GEMV), bound by the bandwidth of reading its weights."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import grouping, launch, packing
from shardwright.kernels.grouping import BoundKernel, ExpertTiles, read_tile
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import Linear
from shardwright.kernels.rowwise_triton import epilogue, norm_multiplier, norm_quant


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def bind(layer: Linear[Tensor], *items: int) -> BoundKernel:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer)
    # An RMS norm's factor can be applied after the sum. A layer norm runs as a kernel of its own.
    fused_norm = layer.norm if layer.norm and layer.norm.bias is None else None

    def run(x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None = None) -> Tensor:
        step = grouping.step_arguments(x, residual, tiles, gemm.outputs)
        _matvec[triton.cdiv(gemm.outputs, tiling.rows), grouping.token_tiles(x, tiles, 1)](
            X=x if fused_norm else norm_quant(x, layer.norm)[0],
            Norm=fused_norm.weight if fused_norm else None,
            eps=fused_norm.eps if fused_norm else 0.0,
            UNIT_OFFSET=bool(fused_norm and fused_norm.unit_offset),
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            num_warps=tiling.warps,
            **step,
            **arguments,
            **launch.pdl_options(),
        )
        out: Tensor = step["Out"]
        return out

    return run


@jit(do_not_specialize=["tokens"])
def _matvec(
    X: Value, W: Value, Scale: Value, RowScale: Value, Zero: Value, Norm: Value, eps: Value,
    Out: Value, Bias: Value, Residual: Value, Tiles: Value, Order: Value, tokens: Value,
    FAN_OUT: tl.constexpr, N: tl.constexpr, UP: tl.constexpr, K: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr, GATED: tl.constexpr, UNIT_OFFSET: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    expert, token = 0, 0
    if Tiles is not None:
        expert, token, count = read_tile(Tiles, tl.program_id(1), tokens, 1, GATED, USE_PDL)
        if count == 0:
            return
        X += token // FAN_OUT * K
    features = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.arange(0, 2 * ROWS if GATED else ROWS)  # the gate's rows, then the same ones of `up`
    rows = tl.minimum(tl.program_id(0) * ROWS + rows % ROWS, N - 1) + rows // ROWS * UP
    rows = (expert * N + rows).to(tl.int64)
    if ELEMENT == "int4_repacked":
        words = W.to(tl.pointer_type(tl.int32))
        y, squares = _sum_int4(
            X, words, Scale, Zero, Norm, rows, K, GROUP, BLOCK_K, COLUMNS, UNIT_OFFSET, USE_PDL
        )
    else:
        y, squares = _sum(
            X, W, Scale, Zero, Norm, rows, K, ELEMENT, GROUP, BLOCK_K, COLUMNS, UNIT_OFFSET, USE_PDL
        )
    if RowScale is not None:
        y *= tl.load(RowScale + rows)
    if Norm is not None:
        y *= tl.rsqrt(squares / K + eps)
    up = y
    if GATED:
        y, up = tl.split(tl.trans(tl.reshape(y, [2, ROWS])))
    mask = features < N
    epilogue(
        y, up, expert, features, token, mask, Out, Bias, Residual, N, UP, ACTIVATION, CLAMP, GATED
    )


@jit
def _sum(
    X: Value, W: Value, Scale: Value, Zero: Value, Norm: Value, rows: Value, K: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr, COLUMNS: tl.constexpr,
    UNIT_OFFSET: tl.constexpr, USE_PDL: tl.constexpr,
) -> Value:  # fmt: skip
    """The rows' products, and the input's sum of squares. Weights load before the PDL wait."""
    FOLD: tl.constexpr = 8 if Scale is None else min(BLOCK_K, 8)
    groups = rows[:, None] * (K // GROUP)
    sums = tl.zeros([rows.shape[0], COLUMNS // FOLD], tl.float32)
    squares = tl.zeros([1, COLUMNS // FOLD], tl.float32)
    for start in range(0, K, COLUMNS):
        # Runs of 8 give x and w the same register layout, whatever the width of an element.
        k = start + tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]
        mask = (k < K) | (K % COLUMNS == 0)
        w = tl.load(W + rows[:, None] * K + k, mask, other=0.0, eviction_policy="evict_first")
        if Scale is not None:
            folded = start + FOLD * tl.arange(0, COLUMNS // FOLD)[None, :]
            within = (folded < K) | (K % COLUMNS == 0)
            scales = tl.load(Scale + groups + folded // GROUP, within, other=0.0)
        pdl_wait(USE_PDL)
        x = tl.load(X + k, mask, other=0.0).to(tl.float32)
        if Norm is not None:
            squares += _fold(x * x, FOLD)
            x *= norm_multiplier(tl.load(Norm + k, mask, other=0.0), UNIT_OFFSET)
        if ELEMENT == "int8":  # through a float's low bits: the converter is slow
            biased = (w.to(tl.uint8, bitcast=True) ^ 128).to(tl.int32)
            w = (biased | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 128)
        w = packing.convert(w, ELEMENT, tl.float32)
        if Zero is not None:
            w -= tl.load(Zero + groups + k // GROUP, mask, other=0.0)
        products = _fold(w * x, FOLD)
        sums += products if Scale is None else products * scales
    return tl.sum(sums, 1), tl.sum(squares)


@jit
def _sum_int4(
    X: Value, W: Value, Scale: Value, Zero: Value, Norm: Value, rows: Value, K: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_K: tl.constexpr, COLUMNS: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> Value:  # fmt: skip
    """A masked nibble is read as a denormal float, so a weight costs one AND and one FMA."""
    WORDS: tl.constexpr = BLOCK_K // 8
    FOLD: tl.constexpr = 4
    sums = tl.zeros([rows.shape[0], COLUMNS // 8 // FOLD], tl.float32)
    squares = tl.zeros([1, COLUMNS // 8], tl.float32)
    for start in range(0, K // 8, COLUMNS // 8):
        word = start + tl.arange(0, COLUMNS // 8)[None, :]
        mask = (word < K // 8) | (K % COLUMNS == 0)
        w = tl.load(
            W + rows[:, None] * (K // 8) + word, mask, other=0, eviction_policy="evict_first"
        )
        k = 8 * (start + FOLD * tl.arange(0, COLUMNS // 8 // FOLD)[None, :])
        group = rows[:, None] * (K // GROUP) + k // GROUP
        within = (k < K) | (K % COLUMNS == 0)
        scales = 1.0 if Scale is None else tl.load(Scale + group, within, other=0.0)
        zero_point = 8.0 if Zero is None else 8.0 + tl.load(Zero + group, within, other=0.0)
        pdl_wait(USE_PDL)
        pair = word // WORDS * (BLOCK_K // 2) + word % WORDS
        part = tl.zeros(w.shape, tl.float32)
        total = tl.zeros_like(squares)
        for quarter in tl.static_range(4):
            even, odd = _load_pairs(X, pair + quarter * WORDS, mask)
            if Norm is not None:
                squares += even * even + odd * odd
                even_weight, odd_weight = _load_pairs(Norm, pair + quarter * WORDS, mask)
                even *= norm_multiplier(even_weight, UNIT_OFFSET)
                odd *= norm_multiplier(odd_weight, UNIT_OFFSET)
            total += even + odd
            part += _nibble_times(w, 4 * quarter, even)
            part += _nibble_times(w, 4 * quarter + 16, odd)
        sums += (_fold(part, FOLD) * 2.0**49 - zero_point * _fold(total, FOLD)) * scales
    return tl.sum(sums, 1), tl.sum(squares)


@jit
def _nibble_times(words: Value, BIT: tl.constexpr, x: Value) -> Value:
    """The nibble at BIT, times x, times 2**-49. Only the low 24 bits of a float count linearly."""
    SHIFT: tl.constexpr = 8 if BIT > 20 else 0
    masked = (words.to(tl.uint32, bitcast=True) >> SHIFT) & (15 << BIT - SHIFT)
    return masked.to(tl.float32, bitcast=True) * (x * 2.0 ** (100 - BIT + SHIFT))


@jit
def _fold(values: Value, FOLD: tl.constexpr) -> Value:
    """Add up the neighbours that one thread holds, so that few sums take registers."""
    return tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // FOLD, FOLD]), 2)


@jit
def _load_pairs(Values: Value, pair: Value, mask: Value) -> Value:
    bits = tl.load(Values.to(tl.pointer_type(tl.int32)) + pair, mask, other=0)
    if Values.dtype.element_ty == tl.bfloat16:
        even = (bits << 16).to(tl.float32, bitcast=True)
        odd = (bits & -65536).to(tl.float32, bitcast=True)
    else:
        even = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        odd = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return even, odd
