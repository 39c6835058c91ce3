"""W4A16 and W8A16 on Hopper, for 9 to 512 tokens or a stack of experts.

The weights are wgmma's left operand, which it takes from registers, so they are unpacked once and
never stored again. While the tensor cores multiply one half of a block of columns, the warps
unpack the other. cp.async fills a ring of stages, the first weights before the PDL wait.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from shardwright.kernels import footprints, grouping, launch, packing, registry
from shardwright.kernels.fragments_gluon import (
    as_floats,
    at_compile_time,
    byte_pair,
    int4_pair,
    jit,
    powers_of_two,
    prefetch,
    remove_offset,
    split_gate,
    store_tile,
    tile_rows,
)
from shardwright.kernels.grouping import BoundKernel, ExpertTiles, output_rows, read_tile
from shardwright.kernels.launch import Value, arrives_last, pdl_wait
from shardwright.kernels.matmul_triton import Tiling, program_tiles
from shardwright.kernels.operands import Gemm, Linear
from shardwright.kernels.rowwise_triton import norm_quant

# Triton has renamed it since 3.6.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# By the tokens of a step: a tile's tokens and rows, and the programs that an SM should have.
_OPTIONS = {
    16: [(16, 64, 4)],
    32: [(32, 64, 4)],
    64: [(64, 64, 3), (64, 128, 2)],
    128: [(128, 64, 1), (128, 128, 1)],
    256: [(128, 128, 1)],
    512: [(256, 128, 1)],
}


def tilings(gemm: Gemm, tokens: int) -> list[Tiling]:
    found = [_fitted(gemm, *option, tokens=tokens) for option in _OPTIONS[tokens]]
    if gemm.rows > 3 * 64 * launch.num_sms():  # short tiles would leave a last wave mostly empty
        found.reverse()
    return found


def _fitted(gemm: Gemm, tile_tokens: int, rows: int, resident: int, tokens: int) -> Tiling:
    """With splits that fill the GPU, and as many stages as then leave all programs resident."""
    tiles = triton.cdiv(gemm.rows, rows) * triton.cdiv(tokens, tile_tokens)
    blocks = gemm.columns // gemm.block_k
    splits = min(max(resident * launch.num_sms() // tiles, 1), footprints.max_splits(gemm), blocks)
    programs_per_sm = min(triton.cdiv(tiles * splits, launch.num_sms()), resident)
    stage_bytes = gemm.block_k * (2 * tile_tokens + rows // gemm.format.values_per_item)
    fitting = registry.shared_memory_bytes(launch.capability()) // programs_per_sm // stage_bytes
    if fitting < 3:  # the program would wait for each copy
        return _fitted(gemm, tile_tokens // 2, rows, resident, tokens)
    stages = min(fitting, 6 if tile_tokens <= 32 else 4)
    return Tiling(tile_tokens, rows, splits, warps=rows // 16, stages=stages)


def bind(layer: Linear[Tensor], *items: int) -> BoundKernel:
    tiling = Tiling(*items)
    gemm = layer.gemm
    arguments = packing.layer_arguments(layer)

    def run(x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None = None) -> Tensor:
        step = grouping.step_arguments(x, residual, tiles, gemm.outputs)
        grid = tiling.grid(x, tiles, gemm)
        _wgmma[grid](
            X=norm_quant(x, layer.norm, launch_next_early=True)[0],
            WARPS=tiling.warps,
            STAGES=tiling.stages,
            **tiling.arguments(grid, x.device),
            **step,
            **arguments,
            **launch.pdl_options(),
        )
        out: Tensor = step["Out"]
        return out

    return run


@at_compile_time
def _pair_layout(warps: int, rows: int, pairs: int) -> Value:
    """The left fragment's layout, over pairs of neighbouring columns."""
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0]]
        + [[0, pair] for pair in powers_of_two(4, pairs)]
        + [[row, 0] for row in powers_of_two(16 * warps, rows)],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[row, 0] for row in powers_of_two(16, 16 * warps)],
        block_bases=[],
        shape=[rows, pairs],
    )


@jit
def _dequantize_half(
    words: Value, scale: Value, zero: Value, HALF: gl.constexpr, ELEMENT: gl.constexpr,
    BLOCK_K: gl.constexpr, LEFT: gl.constexpr, dtype: gl.constexpr,
) -> Value:  # fmt: skip
    """[rows, BLOCK_K / 2]."""
    if ELEMENT != "int4_repacked":
        halves = gl.split(
            gl.permute(gl.reshape(words, [words.shape[0], 2, BLOCK_K // 4]), [0, 2, 1])
        )
        values = byte_pair(halves[HALF].to(gl.uint16).to(gl.int32), 0, ELEMENT, dtype)
    else:
        quarters = gl.join(int4_pair(words, 2 * HALF, dtype), int4_pair(words, 2 * HALF + 1, dtype))
        values = as_floats(gl.permute(quarters, [0, 2, 1]), dtype)
    values = gl.reshape(values, [words.shape[0], BLOCK_K // 2])
    w = remove_offset(gl.convert_layout(values, LEFT, assert_trivial=True), zero, ELEMENT)
    if scale is not None:
        w *= scale.to(dtype)
    return w


@jit(do_not_specialize=["tokens"])
def _wgmma(
    X: Value, W: Value, Scale: Value, RowScale: Value, Zero: Value, Out: Value, Bias: Value,
    Residual: Value, Tiles: Value, Order: Value, Parts: Value, Counters: Value, tokens: Value,
    FAN_OUT: gl.constexpr, N: gl.constexpr, UP: gl.constexpr, K: gl.constexpr,
    ELEMENT: gl.constexpr, GROUP: gl.constexpr, BLOCK_K: gl.constexpr, ACTIVATION: gl.constexpr,
    CLAMP: gl.constexpr, GATED: gl.constexpr, TOKENS: gl.constexpr, ROWS: gl.constexpr,
    SPLITS: gl.constexpr, WARPS: gl.constexpr, STAGES: gl.constexpr, USE_PDL: gl.constexpr,
) -> None:  # fmt: skip
    dtype: gl.constexpr = X.dtype.element_ty
    # A word holds neighbouring columns: two bytes, or two in each quarter of a block of int4.
    word: gl.constexpr = gl.int32 if ELEMENT == "int4_repacked" else gl.int16
    WORDS: gl.constexpr = BLOCK_K // 8 if ELEMENT == "int4_repacked" else BLOCK_K // 2
    RUN: gl.constexpr = 128 // word.primitive_bitwidth  # the words of one 16-byte copy
    RUNS: gl.constexpr = WORDS // RUN
    HALF_K: gl.constexpr = BLOCK_K // 2
    BLOCKS: gl.constexpr = K // BLOCK_K
    AHEAD: gl.constexpr = STAGES - 1
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, TOKENS, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    W_COPY: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // RUNS, RUNS], [WARPS, 1], [1, 0])
    X_COPY: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // BLOCK_K, BLOCK_K // 8], [WARPS, 1], [1, 0]
    )
    w_stages = gl.allocate_shared_memory(
        word, [STAGES, ROWS, WORDS], gl.SwizzledSharedLayout(RUN, 8 // RUNS, RUNS, [1, 0])
    )
    x_stages = gl.allocate_shared_memory(
        dtype, [STAGES, TOKENS, BLOCK_K], gl.NVMMASharedLayout(BLOCK_K, 16, 2)
    )

    token_tile, row_tile = program_tiles(Tiles)
    expert, start, count = read_tile(Tiles, token_tile, tokens, TOKENS, GATED, USE_PDL)
    if Tiles is not None and count == 0:
        return
    first = gl.program_id(2) * BLOCKS // SPLITS
    # Unless it can tell that the loop is entered, ptxas waits for each wgmma in turn.
    steps = gl.maximum((gl.program_id(2) + 1) * BLOCKS // SPLITS - first, 1)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, W_COPY))
    rows = tile_rows(expert, row_tile, rows, N, UP, ROWS, GATED)
    weights = W.to(gl.pointer_type(word)) + (rows.to(gl.int64)[:, None] * BLOCKS + first) * WORDS
    weights += gl.arange(0, WORDS, gl.SliceLayout(0, W_COPY))[None, :]
    for stage in gl.static_range(AHEAD):
        if stage < steps:
            _copy(w_stages.index(stage), weights + stage * WORDS)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LEFT))
    groups = tile_rows(expert, row_tile, rows, N, UP, ROWS, GATED)[:, None] * (K // GROUP)
    if Scale is not None:
        SECTOR: gl.constexpr = 256 // Scale.dtype.element_ty.primitive_bitwidth
        next_scale = gl.load(Scale + groups + first * BLOCK_K // GROUP)
        for group in gl.static_range(SECTOR, K // GROUP // SPLITS + SECTOR - 1, SECTOR):
            prefetch(Scale + groups + gl.minimum(first * BLOCK_K // GROUP + group, K // GROUP - 1))
    if Zero is not None:
        next_zero = gl.load(Zero + groups + first * BLOCK_K // GROUP)
    pdl_wait(USE_PDL)

    token = output_rows(Order, start, count, gl.arange(0, TOKENS, gl.SliceLayout(1, X_COPY)))
    inputs = X + token[:, None] // FAN_OUT * K + first * BLOCK_K
    inputs += gl.arange(0, BLOCK_K, gl.SliceLayout(0, X_COPY))[None, :]
    for stage in gl.static_range(AHEAD):
        if stage < steps:
            _copy(x_stages.index(stage), inputs + stage * BLOCK_K)
        async_copy.commit_group()
    y = hopper.warpgroup_mma_init(gl.zeros([ROWS, TOKENS], gl.float32, SUMS))
    back = gl.zeros([ROWS, HALF_K], dtype, LEFT)
    for step in range(steps):
        async_copy.wait_group(AHEAD - 1)
        hopper.fence_async_shared()
        tl.debug_barrier()
        words = w_stages.index(step % STAGES).load(_pair_layout(WARPS, ROWS, WORDS))
        x = x_stages.index(step % STAGES)
        next_group = gl.minimum(first + step + 1, BLOCKS - 1) // (GROUP // BLOCK_K)
        scale = None
        zero = None
        if Scale is not None:
            scale = next_scale
            next_scale = gl.load(Scale + groups + next_group)
        if Zero is not None:
            zero = next_zero
            next_zero = gl.load(Zero + groups + next_group)
        front = _dequantize_half(words, scale, zero, 0, ELEMENT, BLOCK_K, LEFT, dtype)
        y = hopper.warpgroup_mma(front, x.slice(0, HALF_K, 1).permute((1, 0)), y, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[back])
        back = _dequantize_half(words, scale, zero, 1, ELEMENT, BLOCK_K, LEFT, dtype)
        y = hopper.warpgroup_mma(back, x.slice(HALF_K, HALF_K, 1).permute((1, 0)), y, is_async=True)
        tl.debug_barrier()  # every warp has finished the step before, so its stage is free
        if step + AHEAD < steps:
            _copy(w_stages.index((step + AHEAD) % STAGES), weights + (step + AHEAD) * WORDS)
            _copy(x_stages.index((step + AHEAD) % STAGES), inputs + (step + AHEAD) * BLOCK_K)
        async_copy.commit_group()
        hopper.warpgroup_mma_wait(1, deps=[front])
    y = hopper.warpgroup_mma_wait(0, deps=[y])

    row = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))[:, None]
    if RowScale is not None:
        y *= gl.load(RowScale + tile_rows(expert, row_tile, row, N, UP, ROWS, GATED)).to(gl.float32)
    if SPLITS > 1:
        tile = gl.program_id(0) * gl.num_programs(1) + gl.program_id(1)
        token = gl.arange(0, TOKENS, gl.SliceLayout(0, SUMS))[None, :]
        # In blocks of 8 tokens, so that a warp's fragment is contiguous.
        parts = Parts + tile * SPLITS * ROWS * TOKENS + (token // 8 * ROWS + row) * 8 + token % 8
        gl.store(parts + gl.program_id(2) * ROWS * TOKENS, y)
        if not arrives_last(Counters + tile, SPLITS):
            return
        y = gl.zeros_like(y)
        for split in gl.static_range(SPLITS):
            y += gl.load(parts + split * ROWS * TOKENS, cache_modifier=".cg")
    STORE: gl.constexpr = gl.BlockedLayout([4, 1], [8, 4], [1, WARPS], [0, 1])
    if GATED:
        gate, up = split_gate(y)
        products = gl.convert_layout(gate, STORE)
        up = gl.convert_layout(up, STORE)
    else:
        products = gl.convert_layout(y, STORE)
        up = products
    store_tile(
        products, up, expert, row_tile, Order, start, count, Out, Bias, Residual, N, UP, ACTIVATION,
        CLAMP, GATED,
    )  # fmt: skip
