"""Listing a rank's dense blocks without running them, for compilers, tuners and the planner."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Generic, NoReturn

from shardwright.kernels.operands import Gemm, RoutedExperts
from shardwright.models.layer import Layer
from shardwright.models.layout import RankLayout
from shardwright.models.mixer_ops import MixerOp
from shardwright.models.ops import DenseBlock, LayerContext, T, Weights
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard, rank_parts, weights_of
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import EMBEDDING, HEAD, layer_part


def head_block(spec: ModelSpec, head: Weights[T], embedding: Weights[T] | None) -> DenseBlock[T]:
    norm = head.norm("final_norm", spec.final_norm)
    if "logits.weight" in head.tensors:
        return DenseBlock("head", {"logits": head.linear("logits", norm)})
    assert embedding, "a tied head is the embedding of the same rank"
    return DenseBlock("head", {"logits": embedding.linear("tokens", norm)})


def rank_blocks(
    layout: RankLayout, scheme: Scheme, tensor_of: Callable[[Shard], T]
) -> list[DenseBlock[T]]:
    """In the order in which they run, over whatever `tensor_of` gives for each shard."""
    return _record(layout, scheme, tensor_of).blocks


def rank_experts(layout: RankLayout, scheme: Scheme) -> list[RoutedExperts[Shard]]:
    """Of each layer that has them. They are in no dense block."""
    if not any(layout.spec.layers[layer].experts for layer in layout.layers):
        return []
    return _record(layout, scheme, lambda shard: shard).routed


def _record(layout: RankLayout, scheme: Scheme, tensor_of: Callable[[Shard], T]) -> "_Recorder[T]":
    parts: Mapping[str, Weights[T]] = {
        part: weights_of(shards, {shard.name: tensor_of(shard) for shard in shards})
        for part, shards in rank_parts(layout, scheme).items()
    }
    recorder = _Recorder[T]()
    for layer in layout.layers:
        context = LayerContext(layer, layout.tp, parts[layer_part(layer)], recorder)
        Layer(layout.spec.layers[layer], context)
    if layout.last:
        recorder.dense(head_block(layout.spec, parts[HEAD], parts.get(EMBEDDING)))
    return recorder


@lru_cache(16)
def rank_gemms(layout: RankLayout, scheme: Scheme) -> Sequence[Gemm]:
    """The shape and the format of each linear layer, in order."""
    blocks = rank_blocks(layout, scheme, lambda shard: shard)
    return [linear.gemm for block in blocks for linear in block.linears.values()]


def _not_run(*arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError("these layers were bound only to list their blocks")


class _Recorder(Generic[T]):
    """Ops that keep the blocks which a layer binds."""

    scale = normalize = add_norm = all_reduce = staticmethod(_not_run)

    def __init__(self) -> None:
        self.blocks: list[DenseBlock[T]] = []
        self.routed: list[RoutedExperts[T]] = []

    def experts(self, op: RoutedExperts[T]) -> Callable[[T, T | None, T | None], T]:
        self.routed.append(op)
        return _not_run

    def dense(self, block: DenseBlock[T]) -> Callable[[T, T | None], T]:
        self.blocks.append(block)
        return _not_run

    def mixer(self, op: MixerOp[T]) -> Callable[..., T]:
        return _not_run
