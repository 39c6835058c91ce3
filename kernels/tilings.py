"""Tilings to try for a layer. The first of each list was best on Hopper, over common shapes."""

import triton

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels import footprints, launch, matmul_triton, matvec_triton, registry
from shardwright.kernels.operands import Gemm

# By the tokens of a tile: its rows, its warps, and the programs that an SM should have.
_Options = dict[int, list[tuple[int, int, int]]]
_DEQUANTIZING: _Options = {
    16: [(32, 2, 6), (64, 4, 2), (128, 4, 3), (128, 8, 2), (32, 2, 3)],
    32: [(64, 4, 4), (64, 4, 2), (128, 4, 2), (128, 8, 1)],
    64: [(64, 4, 2), (128, 4, 2), (128, 8, 1)],
    128: [(128, 8, 1), (64, 4, 1)],
}
_DIRECT: _Options = {
    16: [(64, 4, 2), (32, 2, 4), (64, 4, 1), (64, 4, 4)],
    32: [(64, 4, 2), (32, 2, 4), (64, 4, 1), (128, 4, 1)],
    64: [(64, 4, 1), (64, 4, 2), (128, 4, 1)],
    128: [(64, 4, 1), (128, 8, 1)],
}
_DIRECT_EXPERTS: _Options = _DIRECT | {64: [(128, 4, 1)], 128: [(256, 8, 1), (128, 4, 1)]}
_MAX_STAGES = 4


def for_matvec(gemm: Gemm, tokens: int) -> list[matvec_triton.Tiling]:
    element = gemm.format.element
    if element == "int4":
        rows = 16 if gemm.columns <= 4096 else 8
        widest = 4096
    else:
        rows = 8 if element == "int8" and gemm.normed else 4
        widest = 2048
    if gemm.gated:
        rows //= 2
    columns = min(widest, triton.next_power_of_2(gemm.columns))
    if 0 < gemm.columns % columns < columns / 2:  # the last iteration would be mostly masked
        columns //= 2
    columns = max(columns, 32)
    warps = max(1, 4 * columns // widest)
    options = [
        matvec_triton.Tiling(count, *shape)
        for shape in ((columns, warps), (max(columns // 2, 32), max(warps // 2, 1)))
        for count in (rows, rows // 2)
    ]
    if gemm.experts:
        options = [_for_expert_matvec(gemm, options), *options]
    return list(dict.fromkeys(options))


def _for_expert_matvec(gemm: Gemm, dense: list[matvec_triton.Tiling]) -> matvec_triton.Tiling:
    if gemm.format.element == "int4":
        return dense[3] if gemm.gated else dense[1]
    if gemm.columns <= 1024 and not gemm.gated:  # one warp needs no sum through shared memory
        return matvec_triton.Tiling(rows=max(64 // gemm.format.bits, 4), columns=256, warps=1)
    return dense[0]._replace(rows=4)


def for_matmul(gemm: Gemm, tokens: int) -> list[matmul_triton.Tiling]:
    block = min(max(tokens, 16), 128)
    if gemm.dtype == "float32" or launch.capability() < (8, 0):
        block = min(block, 32)  # with no tensor cores, the operands fill the registers
    if gemm.dtype == "float32":
        return _fitted(gemm, tokens, block, _DIRECT[block], input_bytes=4)
    if not gemm.format.is_quantized:
        return _fitted(gemm, tokens, block, _direct(gemm)[block], input_bytes=2)
    if gemm.format.element == "int4" and launch.capability()[0] in (10, 11):
        block = min(block, 64)  # each of its four dots may get its own sums in tensor memory
    options = _DEQUANTIZING[block]
    if block == 64 and gemm.rows >= 128 * launch.num_sms():
        options = [options[1], *options]
    return _fitted(gemm, tokens, block, options, input_bytes=2)


def for_w8a8(gemm: Gemm, tokens: int) -> list[matmul_triton.Tiling]:
    block = min(max(tokens, 16), 128)
    return _fitted(gemm, tokens, block, _direct(gemm)[block], input_bytes=1)


def _direct(gemm: Gemm) -> _Options:
    return _DIRECT_EXPERTS if gemm.experts else _DIRECT


def _fitted(
    gemm: Gemm, tokens: int, block: int, options: list[tuple[int, int, int]], input_bytes: int
) -> list[matmul_triton.Tiling]:
    """With enough splits to fill the GPU, and the pipeline stages that its shared memory holds."""
    found = []
    for rows, warps, resident in options:
        tiles = triton.cdiv(gemm.rows, rows) * triton.cdiv(tokens, block)
        most = min(max(resident * launch.num_sms() // tiles, 1), footprints.max_splits(gemm))
        steps = triton.cdiv(gemm.columns, gemm.tile_k)
        splits = max(count for count in range(1, most + 1) if steps % count == 0)
        weight_bytes = ITEM_BYTES[gemm.format.storage] / gemm.format.values_per_item
        stages = _stages(gemm.tile_k * (rows * weight_bytes + block * input_bytes))
        if stages >= 2:
            found.append(matmul_triton.Tiling(block, rows, splits, warps, stages))
    return list(dict.fromkeys(found))


def _stages(stage_bytes: float) -> int:
    capability = launch.capability()
    buffers = int(registry.shared_memory_bytes(capability) // stage_bytes)
    # mma.sync takes its operands from registers, which hold one stage.
    reads_shared_memory = capability[0] in (9, 10, 11)
    return min(buffers if reads_shared_memory else buffers + 1, _MAX_STAGES)
