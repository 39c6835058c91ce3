"""Grouped GEMM: how the matmul kernels run a stack of experts in one launch.

A *pair* is one token's choice of one expert, numbered token * top_k + choice. It has a row in the
outputs of both of the expert's layers. The router puts the pairs of each expert into *tiles*, and
a program multiplies one tile by some rows of that expert. A dense layer is the case of one expert,
whose tiles are runs of tokens.
"""

from typing import Any, NamedTuple, Protocol

import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels.launch import Value, jit, pdl_wait


class ExpertTiles(NamedTuple):
    table: Tensor
    """int32 [tiles, 3]: the expert, where its pairs start in `order`, and how many they are.

    There are as many tiles as a step could need, so that the host never waits. The rest are empty.
    """
    order: Tensor | None
    """int32: the pairs, by expert. None if they are in their own order."""
    pairs: int


class BoundKernel(Protocol):
    def __call__(
        self, x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None = None, /
    ) -> Tensor: ...


def step_arguments(
    x: Tensor, residual: Tensor | None, tiles: ExpertTiles | None, features: int
) -> dict[str, Any]:
    """What every matmul kernel is told about a step, with its output."""
    rows = tiles.pairs if tiles else len(x)
    return {
        "Out": x.new_empty(rows, features),
        "Residual": residual,
        "Tiles": tiles.table if tiles else None,
        "Order": tiles.order if tiles else None,
        "tokens": len(x),
        "FAN_OUT": rows // len(x),  # the rows of the output that read one row of the input
    }


def token_tiles(x: Tensor, tiles: ExpertTiles | None, tile_tokens: int) -> int:
    return len(tiles.table) if tiles else int(triton.cdiv(len(x), tile_tokens))


@jit
def read_tile(
    Tiles: Value, tile: Value, tokens: Value, TOKENS: tl.constexpr, GATED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> Value:  # fmt: skip
    """A row of `ExpertTiles.table`. A program may end at once if its count is 0."""
    if Tiles is None:
        return 0, tile * TOKENS, tokens - tile * TOKENS
    else:
        # The gated layer comes straight after the router. When the other starts, the tiles are
        # complete, so it can load weights before its own wait.
        if GATED:
            pdl_wait(USE_PDL)
        expert = tl.load(Tiles + 3 * tile, cache_modifier=".cg")
        first = tl.load(Tiles + 3 * tile + 1, cache_modifier=".cg")
        count = tl.load(Tiles + 3 * tile + 2, cache_modifier=".cg")
        if count == 0:  # or this kernel could end before the one that it follows
            pdl_wait(USE_PDL)
        return expert, first, count


@jit
def output_rows(Order: Value, first: Value, count: Value, place: Value) -> Value:
    """Of the places in a tile. Those past its end repeat the last."""
    rows = first + tl.minimum(place, count - 1)
    if Order is not None:
        rows = tl.load(Order + rows, cache_modifier=".cg").to(tl.int64)
    return rows
