"""Linear layers on a GPU: the kernel and the tiling to take for each number of tokens."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from shardwright.kernels import launch, packing, registry
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Gemm, Linear

TOKEN_BUCKETS = (1, 8, 16, 32, 64, 128, 256, 512)
"""A step takes the config of the first bucket that holds its tokens."""

_LONG_STEP = TOKEN_BUCKETS[-1] + 1


class KernelConfig(NamedTuple):
    kernel: str
    """Its name in the registry."""
    tiling: tuple[int, ...] = ()


Tuning = Mapping[str, KernelConfig]
"""The fastest configs that were measured, by `tuning_key`."""


def bind(layer: Linear[Tensor], tuning: Tuning | None = None) -> Bound:
    layer = packing.repack(layer)
    chosen = {bucket: _choose(layer, bucket, tuning or {}) for bucket in buckets(layer.gemm)}
    for_long_steps = configs(layer.gemm, _LONG_STEP)[0]
    bound = {config: bind_config(layer, config) for config in {*chosen.values(), for_long_steps}}

    def run(x: Tensor, residual: Tensor | None) -> Tensor:
        for bucket, config in chosen.items():
            if len(x) <= bucket:
                return bound[config](x, residual)
        return bound[for_long_steps](x, residual)

    return run


def buckets(gemm: Gemm) -> list[int]:
    """Without those that need no choice of their own, and so join the next."""
    needed = []
    for bucket, following in pairwise((*TOKEN_BUCKETS, _LONG_STEP)):
        candidates = configs(gemm, bucket)
        same_work = bucket < 16 or len(candidates) == 1  # tl.dot pads a step to 16 tokens
        if not (same_work and candidates == configs(gemm, following)):
            needed.append(bucket)
    return needed


def tuning_key(layer: Linear[Tensor], tokens: int) -> str:
    """All that bears on a layer's speed."""
    gemm = layer.gemm
    traits = [
        gemm.format.element,
        f"{gemm.rows}x{gemm.columns}/{gemm.group_size}",
        "zero_point" if gemm.format.zero_point else None,
        layer.activation,
        "norm" if layer.norm else None,
        f"tokens={tokens}",
    ]
    return " ".join(filter(None, traits))


def configs(gemm: Gemm, tokens: int) -> list[KernelConfig]:
    """Those that are worth timing. The first is the one to take with no measurement."""
    found = []
    for kernel in registry.linear_kernels(gemm, launch.capability(), tokens):
        tilings = registry.load(kernel.tilings)(gemm, tokens) if kernel.tilings else [()]
        found += [KernelConfig(kernel.name, tuple(tiling)) for tiling in tilings]
    return list(dict.fromkeys(found))


def bind_config(layer: Linear[Tensor], config: KernelConfig) -> Bound:
    """`layer` has been repacked."""
    kernel = next(kernel for kernel in registry.KERNELS if kernel.name == config.kernel)
    bound: Bound = registry.load(kernel.bind)(layer, *config.tiling)
    return bound


def _choose(layer: Linear[Tensor], tokens: int, tuning: Tuning) -> KernelConfig:
    """A config that was tuned by another version or for another card may not be one of ours."""
    candidates = configs(layer.gemm, tokens)
    tuned = tuning.get(tuning_key(layer, tokens))
    return tuned if tuned is not None and tuned in candidates else candidates[0]
