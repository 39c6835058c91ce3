"""Which layers each rank owns, and its place among the ranks that split them."""

from dataclasses import dataclass

from shardwright.models.caches import PagedCacheSpec, StateSpec
from shardwright.models.parallel import Parallel, TPRank, split_evenly
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class RankLayout:
    spec: ModelSpec
    tp: TPRank
    layers: range

    @property
    def first(self) -> bool:
        """It is in the first pipeline stage, which has the embedding."""
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        """It is in the last pipeline stage, which has the head."""
        return self.layers.stop == len(self.spec.layers)

    @property
    def is_tp_rank0(self) -> bool:
        return self.tp.rank == 0

    @property
    def vocab(self) -> range:
        return self.spec.rank_vocab(self.tp)

    def kv_caches(self) -> dict[int, PagedCacheSpec]:
        """By layer, of those that keep something for each token."""
        return {n: one for n, one in self._caches().items() if not isinstance(one, StateSpec)}

    def states(self) -> dict[int, StateSpec]:
        """By layer, of those that keep a recurrent state."""
        return {n: one for n, one in self._caches().items() if isinstance(one, StateSpec)}

    def _caches(self) -> dict[int, PagedCacheSpec | StateSpec]:
        return {layer: self.spec.layers[layer].mixer.cache(self.tp) for layer in self.layers}


def rank_layouts(spec: ModelSpec, parallel: Parallel) -> list[RankLayout]:
    """One replica's ranks: pipeline stage by pipeline stage, tensor-parallel ranks side by side."""
    tp, pp, depth = parallel.tp, parallel.pp, len(spec.layers)
    most = min(sublayer.body.max_tp for layer in set(spec.layers) for sublayer in layer.sublayers)
    if tp > most:
        raise ShardwrightError(
            f"parallel.tp={tp} leaves a rank with no attention head. This model works with "
            f"parallel.tp from 1 to {most}; use parallel.pp or parallel.dp for more ranks."
        )
    if pp > depth:
        raise ShardwrightError(
            f"parallel.pp={pp} leaves a stage with no layer. This model works with parallel.pp "
            f"from 1 to {depth}."
        )
    return [
        RankLayout(spec, TPRank(rank, tp), layers)
        for layers in split_evenly(range(depth), pp)
        for rank in range(tp)
    ]
