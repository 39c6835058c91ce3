"""Routed experts on a GPU: the router, two grouped GEMMs and the weighted sum."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

import triton
from torch import Tensor

from shardwright.kernels import linear_gpu, packing, routing_triton
from shardwright.kernels.experts import BoundExperts
from shardwright.kernels.grouping import BoundKernel
from shardwright.kernels.linear_gpu import KernelConfig
from shardwright.kernels.operands import Linear, RoutedExperts

EXPERT_TILES = (1, 8, 16, 32, 64, 128)
"""The buckets: the tokens in a tile. 1 is for a step of one token."""

Choices = Mapping[int, tuple[KernelConfig, KernelConfig]]
"""By bucket: configs for the two layers, in place of the defaults."""


class _Kernels(NamedTuple):
    up: BoundKernel
    down: BoundKernel
    tile_tokens: int


def bind(op: RoutedExperts[Tensor], choices: Choices | None = None) -> BoundExperts:
    # The stored weights are dropped, as repacking may have copied them.
    op = replace(op, up=packing.repack(op.up), down=packing.repack(op.down))
    route = routing_triton.bind(op)

    @cache
    def kernels(bucket: int) -> _Kernels:
        defaults = tuple(configs(op, stack, bucket)[0] for stack in op.stacks)
        chosen = (choices or {}).get(bucket, defaults)
        up, down = (
            cast(BoundKernel, linear_gpu.bind_config(stack, config))
            for stack, config in zip(op.stacks, chosen, strict=True)
        )
        # Except for one token's, every tiling starts with the tokens that it takes.
        tile_tokens = 1 if bucket == 1 else min(config.tiling[0] for config in chosen)
        return _Kernels(up, down, tile_tokens)

    def run(x: Tensor, shared: Tensor | None, residual: Tensor | None) -> Tensor:
        up, down, tile_tokens = kernels(tile_bucket(op, len(x)))
        routes = route(x, tile_tokens)
        outputs = down(up(routes.normed, None, routes.tiles), None, routes.tiles)
        return routing_triton.combine(outputs, routes, shared, residual, op)

    return run


def tile_bucket(op: RoutedExperts[Tensor], tokens: int) -> int:
    """Twice an expert's mean share, so that one tile holds all the tokens of most experts."""
    if tokens == 1:
        return 1
    wanted = min(tokens, triton.cdiv(2 * tokens * op.routing.top_k, op.count))
    return next((bucket for bucket in EXPERT_TILES[1:] if bucket >= wanted), EXPERT_TILES[-1])


def configs(op: RoutedExperts[Tensor], stack: Linear[Tensor], bucket: int) -> list[KernelConfig]:
    """Tilings depend on the rows that a step multiplies. One token uses only top_k experts."""
    gemm = stack.gemm
    active = min(op.routing.top_k, gemm.experts) if bucket == 1 else gemm.experts
    used = replace(gemm, rows=gemm.rows // gemm.experts * active, experts=active)
    return linear_gpu.configs(used, bucket)
