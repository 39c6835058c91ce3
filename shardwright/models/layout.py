"""Which layers, heads and columns each rank owns."""

import math
from dataclasses import dataclass

from shardwright.models.caches import KVCacheSpec
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import Axis, axis_size
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def ranks(self) -> int:
        """The ranks of one replica, which are the ones that have files."""
        return self.tp * self.pp

    @property
    def world(self) -> int:
        return self.ranks * self.dp


@dataclass(frozen=True)
class RankLayout:
    spec: ModelSpec
    tp_rank: int
    layers: range
    heads: range
    kv_heads: range
    mlp: range
    vocab: range
    """Equally long on every rank, so it may run past the vocabulary. Those rows are zero."""

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        return self.layers.stop == self.spec.layers

    @property
    def is_tp_rank0(self) -> bool:
        """Of the ranks whose outputs are summed, this one adds the bias and the residual."""
        return self.tp_rank == 0

    def kv_caches(self) -> dict[int, KVCacheSpec]:
        """By layer."""
        spec, heads = self.spec, len(self.kv_heads)
        return {n: KVCacheSpec(heads, spec.head_dim, spec.window(n)) for n in self.layers}

    def span(self, axis: Axis) -> range:
        width = self.spec.head_dim
        split = {
            "q": _scaled(self.heads, width),
            "kv": _scaled(self.kv_heads, width),
            "mlp": self.mlp,
            "vocab": self.vocab,
        }
        return split.get(axis, range(axis_size(self.spec, axis)))


def rank_layouts(spec: ModelSpec, parallel: Parallel) -> list[RankLayout]:
    """One replica's ranks: pipeline stage by pipeline stage, tensor-parallel ranks side by side."""
    tp, pp = parallel.tp, parallel.pp
    if tp > (most := min(spec.heads, spec.mlp_width)):
        raise ShardwrightError(
            f"parallel.tp={tp} leaves a rank with no attention head. This model works with "
            f"parallel.tp from 1 to {most}; use parallel.pp or parallel.dp for more ranks."
        )
    if pp > spec.layers:
        raise ShardwrightError(
            f"parallel.pp={pp} leaves a stage with no layer. This model works with parallel.pp "
            f"from 1 to {spec.layers}."
        )
    heads = _split_heads(spec, tp)
    unit = _mlp_unit(spec.mlp_width, tp)
    mlp = [_scaled(units, unit) for units in split_evenly(range(spec.mlp_width // unit), tp)]
    rows = spec.vocab if tp == 1 else 8 * math.ceil(spec.vocab / tp / 8)
    return [
        RankLayout(spec, i, layers, *heads[i], mlp[i], range(i * rows, (i + 1) * rows))
        for layers in split_evenly(range(spec.layers), pp)
        for i in range(tp)
    ]


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive pieces whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(len(items), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[edges[part] : edges[part + 1]] for part in range(parts)]


def _split_heads(spec: ModelSpec, tp: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads. A query head always sits with its KV head."""
    group, kv_heads = spec.heads // spec.kv_heads, range(spec.kv_heads)
    if tp <= spec.kv_heads:
        return [(_scaled(own, group), own) for own in split_evenly(kv_heads, tp)]
    return [
        (heads, range(kv, kv + 1))
        for kv, ranks in zip(kv_heads, split_evenly(range(tp), spec.kv_heads), strict=True)
        for heads in split_evenly(range(kv * group, (kv + 1) * group), len(ranks))
    ]


def _mlp_unit(width: int, tp: int) -> int:
    """Cuts fall on multiples of this, which keeps quantization groups whole and rows aligned."""
    return next(
        unit for unit in (128, 64, 32, 16, 8, 4, 2, 1) if width % unit == 0 and width >= unit * tp
    )


def _scaled(items: range, width: int) -> range:
    return range(items.start * width, items.stop * width)
