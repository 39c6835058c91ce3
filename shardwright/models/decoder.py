"""The decoder, as one rank runs it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.attention import AttentionMetadata
from shardwright.kernels.linear import Bound, normalize
from shardwright.kernels.operands import Norm
from shardwright.models.blocks import Block, head_block, layer_blocks, norm
from shardwright.models.layout import RankLayout
from shardwright.models.ops import Alibi, PagedAttention
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import EMBEDDING, HEAD, layer_part
from shardwright.quantization.scheme import Scheme

Part = Mapping[str, Tensor]


class Machinery(Protocol):
    """What the runtime lends the decoder."""

    scheme: Scheme

    def load(self, part: str) -> Part: ...
    def bind(self, block: Block[Tensor]) -> Bound: ...
    def attention(
        self, op: PagedAttention[Tensor]
    ) -> Callable[[Tensor, AttentionMetadata], Tensor]: ...
    def all_reduce(self, partial: Tensor) -> Tensor: ...
    def all_gather(self, columns: Tensor) -> Tensor: ...


def positioned(spec: ModelSpec, embedding: Part, hidden: Tensor, positions: Tensor) -> Tensor:
    """The first layer's input, from the tokens' rows of the embedding."""
    if spec.learned_positions:
        hidden += F.embedding(positions, embedding["positions.weight"])
    embedding_norm = norm(spec, embedding, "embedding_norm")
    return normalize(hidden, embedding_norm) if embedding_norm else hidden


def attention_of(layout: RankLayout, layer: int, part: Part) -> PagedAttention[Tensor]:
    spec = layout.spec
    q_norm, k_norm = (norm(spec, part, module) for module in ("q_norm", "k_norm"))
    alibi = Alibi(spec.heads, layout.heads) if spec.alibi else None
    if spec.alibi == "falcon":
        alibi = Alibi(spec.heads, layout.heads, spec.head_dim**-0.5, "bfloat16")
    cache, scale = layout.kv_caches()[layer], spec.score_scale(layer)
    return PagedAttention(
        layer, len(layout.heads), cache, scale, None, spec.rope, alibi, q_norm, k_norm
    )


class Layer:
    def __init__(self, layout: RankLayout, index: int, machinery: Machinery) -> None:
        spec, part = layout.spec, machinery.load(layer_part(index))
        self.qkv, self.out, self.mlp = map(
            machinery.bind, layer_blocks(layout, machinery.scheme, part)
        )
        self.attend, self.all_reduce = (
            machinery.attention(attention_of(layout, index, part)),
            machinery.all_reduce,
        )
        self.is_tp_rank0, self.parallel = layout.is_tp_rank0, spec.parallel_residual
        self.attention_norm, self.mlp_norm = (
            norm(spec, part, module) if spec.normed_residual else None
            for module in ("attention_norm", "mlp_norm")
        )

    def __call__(self, hidden: Tensor, batch: AttentionMetadata) -> Tensor:
        attended = self.attend(self.qkv(hidden, None), batch)
        partial = self.out(attended, self._residual(hidden, self.attention_norm))
        if self.parallel:
            return self.all_reduce(self.mlp(hidden, partial))
        hidden = self.all_reduce(partial)
        return self.all_reduce(self.mlp(hidden, self._residual(hidden, self.mlp_norm)))

    def _residual(self, hidden: Tensor, through: Norm[Tensor] | None) -> Tensor | None:
        if not self.is_tp_rank0:
            return None
        return normalize(hidden, through) if through else hidden


class Decoder:
    """With `resident` off, each layer is loaded when it is reached and dropped after it."""

    def __init__(self, layout: RankLayout, machinery: Machinery, resident: bool = True) -> None:
        self._layout, self._machinery = layout, machinery
        self._embedding = machinery.load(EMBEDDING) if layout.first else {}
        self._resident = list(self._load_layers()) if resident else None
        if layout.last:
            self._head = machinery.bind(
                head_block(layout.spec, machinery.scheme, machinery.load(HEAD), self._embedding)
            )

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        spec, own, table = self._layout.spec, self._layout.vocab, self._embedding["tokens.weight"]
        if own == range(spec.vocab):
            hidden = F.embedding(tokens, table)
        else:
            local = (tokens - own.start).clamp(0, len(own) - 1)
            hidden = F.embedding(local, table) * (local + own.start == tokens)[:, None]
        return positioned(spec, self._embedding, self._machinery.all_reduce(hidden), positions)

    def run_layers(self, hidden: Tensor, batch: AttentionMetadata) -> Tensor:
        for layer in self._resident or self._load_layers():
            hidden = layer(hidden, batch)
            del layer  # a streamed layer goes before the next one comes
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._machinery.all_gather(self._head(hidden, None))[:, : self._layout.spec.vocab]

    def _load_layers(self) -> Iterable[Layer]:
        return (Layer(self._layout, index, self._machinery) for index in self._layout.layers)
