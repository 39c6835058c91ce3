"""The decoder as one rank runs it: the embedding, its pipeline stage's layers, and the head."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.linear import normalize
from shardwright.models.blocks import head_block
from shardwright.models.layer import Layer
from shardwright.models.layout import RankLayout
from shardwright.models.ops import LayerContext, Ops, Weights
from shardwright.models.scheme import Scheme
from shardwright.models.shards import rank_parts, weights_of
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import EMBEDDING, HEAD, layer_part


class Runner(Ops[Tensor], Protocol):
    """What the decoder needs from the runtime, beyond a layer's operations."""

    scheme: Scheme

    def load(self, part: str) -> Mapping[str, Tensor]:
        """The tensors in a part's file, on the rank's device."""

    def all_gather(self, columns: Tensor) -> Tensor:
        """The tensor-parallel ranks' columns, side by side."""


def first_layer_input(
    spec: ModelSpec, embedding: Weights[Tensor], rows: Tensor, positions: Tensor
) -> Tensor:
    """From the tokens' rows of the embedding, which it may overwrite."""
    if spec.embedding_scale != 1:
        # transformers rounds the factor to the activations' dtype.
        rows *= torch.tensor(spec.embedding_scale, dtype=rows.dtype).item()
    if spec.learned_positions:
        rows += F.embedding(positions, embedding.tensors["positions.weight"])
    if spec.embedding_norm:
        return normalize(rows, embedding.norm("embedding_norm", spec.embedding_norm))
    return rows


class Decoder:
    """With `resident` off, each layer is loaded when it is reached and dropped after it."""

    def __init__(self, layout: RankLayout, runner: Runner, resident: bool = True) -> None:
        self._layout, self._spec, self._runner = layout, layout.spec, runner
        self._shards = rank_parts(layout, runner.scheme)
        self._embedding = self._load(EMBEDDING) if layout.first else None
        self._resident = {layer: self._load_layer(layer) for layer in layout.layers if resident}
        if layout.last:
            self._head = runner.dense(head_block(self._spec, self._load(HEAD), self._embedding))

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        assert self._embedding
        table, own = self._embedding.tensors["tokens.weight"], self._layout.vocab
        if self._layout.tp.size == 1:
            rows = F.embedding(tokens, table)
        else:  # each rank supplies the tokens in its range, and zeros for the others
            local = (tokens - own.start).clamp(0, len(own) - 1)
            is_own = local + own.start == tokens
            rows = self._runner.all_reduce(F.embedding(local, table) * is_own[:, None])
        return first_layer_input(self._spec, self._embedding, rows, positions)

    def run_layers(self, hidden: Tensor, metadata: Any) -> Tensor:
        for layer in self._layout.layers:
            hidden = self._run_layer(layer, hidden, metadata)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden, None)
        if self._spec.logit_divisor != 1:
            logits /= self._spec.logit_divisor
        if softcap := self._spec.logit_softcap:
            logits.div_(softcap).tanh_().mul_(softcap)
        return self._runner.all_gather(logits)[:, : self._spec.vocab]

    def _load(self, part: str) -> Weights[Tensor]:
        return weights_of(self._shards[part], self._runner.load(part))

    def _run_layer(self, layer: int, hidden: Tensor, metadata: Any) -> Tensor:
        return (self._resident.get(layer) or self._load_layer(layer))(hidden, metadata)

    def _load_layer(self, layer: int, ops: Ops[Tensor] | None = None) -> Layer[Tensor]:
        weights = self._load(layer_part(layer))
        context = LayerContext[Tensor](layer, self._layout.tp, weights, ops or self._runner)
        return Layer(self._spec.layers[layer], context)
