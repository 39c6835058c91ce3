"""Tilings to try for a layer. The first of each list was best on an H100, over Llama's shapes."""

import torch
import triton
from torch import Tensor

from shardwright.kernels import launch, matmul_triton, matvec_triton, packing
from shardwright.kernels.operands import Linear

# By the tokens of a tile: rows, warps, and the programs that a processor should have.
_PACKED = {
    16: [(32, 2, 6), (64, 4, 2), (128, 4, 3), (128, 8, 2), (32, 2, 3)],
    32: [(64, 4, 4), (64, 4, 2), (128, 4, 2), (128, 8, 1)],
    64: [(64, 4, 2), (128, 4, 2), (128, 8, 1)],
    128: [(128, 8, 1), (64, 4, 1)],
}
_DIRECT = {
    16: [(64, 4, 2), (32, 2, 4), (64, 4, 1), (64, 4, 4)],
    32: [(64, 4, 2), (32, 2, 4), (64, 4, 1), (128, 4, 1)],
    64: [(64, 4, 1), (64, 4, 2), (128, 4, 1)],
    128: [(64, 4, 1), (128, 8, 1)],
}
_MOST_SPLITS = 8


def for_matvec(layer: Linear[Tensor]) -> list[matvec_triton.Tiling]:
    columns, dtype = packing.columns_of(layer), layer.weight.dtype
    if dtype == torch.int16:
        rows, block = 16 if columns <= 4096 else 8, 4096
    else:
        rows, block = 8 if dtype == torch.int8 and layer.norm else 4, 2048
    step = min(block, triton.next_power_of_2(columns))
    if columns % step and columns % step < step / 2:  # the last step would be mostly idle
        step //= 2
    rows, step, warps = rows // (1 + layer.gated), max(step, 32), max(1, 4 * step // block)
    narrower = (max(step // 2, 32), max(warps // 2, 1))
    options = [
        (count, *shape) for shape in ((step, warps), narrower) for count in (rows, rows // 2)
    ]
    return [matvec_triton.Tiling(*option) for option in dict.fromkeys(options)]


def for_matmul(layer: Linear[Tensor], tokens: int) -> list[matmul_triton.Tiling]:
    block, unpacks = (
        min(max(tokens, 16), 128),
        layer.scale is not None and not layer.quantize_activations,
    )
    options = (_PACKED if unpacks else _DIRECT)[block]
    if unpacks and block == 64 and len(layer.weight) >= 128 * launch.num_sms():
        options = [options[1], *options]
    units, found = packing.columns_of(layer) // packing.unit_of(layer), []
    for rows, warps, resident in options:
        tiles = triton.cdiv(len(layer.weight), rows) * triton.cdiv(tokens, block)
        most = min(max(resident * launch.num_sms() // tiles, 1), _MOST_SPLITS)
        splits = max(count for count in range(1, most + 1) if units % count == 0)
        found.append(matmul_triton.Tiling(block, rows, splits, warps))
    return list(dict.fromkeys(found))
