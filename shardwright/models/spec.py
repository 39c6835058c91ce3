"""The description of a model, from which everything else is derived."""

import math
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from shardwright.formats.dtypes import Dtype
from shardwright.models.layer import LayerSpec
from shardwright.models.norms import NormSpec
from shardwright.models.parallel import UNSPLIT, TPRank
from shardwright.models.rope import Rope
from shardwright.models.sizes import Positive, Size
from shardwright.models.tensors import EMBEDDING, HEAD, Module, Slice, TensorSpec, layer_part

_VOCAB_ALIGNMENT = 8


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    dtype: Dtype = "bfloat16"
    hidden: Size
    vocab: Size
    context: Size
    """The length that the model was made for."""
    rope: Rope | None = None
    """The config's main rope, which the `model.rope_*` settings correct. Each layer has its own."""

    embedding_scale: Positive = 1.0
    learned_positions: bool = False
    embedding_norm: NormSpec | None = None
    layers: Annotated[tuple[LayerSpec, ...], Meta(min_length=1, max_length=1024)]
    final_norm: NormSpec
    tied: bool = False
    """The embedding serves as the head."""
    logit_divisor: Positive = 1.0
    logit_softcap: Positive | None = None
    """Logits become softcap * tanh(logit / softcap)."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ropes of the layers."""
        return tuple(dict.fromkeys(layer.mixer.rope for layer in self.layers if layer.mixer.rope))

    @property
    def parameter_count(self) -> int:
        stored = (t for t in self.tensors() if not (self.tied and t.role == "head"))
        return sum(tensor.size for tensor in stored if tensor.role != "buffer")

    @property
    def active_parameter_count(self) -> int:
        """Less the experts that a token does not go through."""
        idle = 0
        for tensor in self.tensors():
            if tensor.experts and (experts := self.layers[tensor.layer or 0].experts):
                idle += tensor.size // experts.count * (experts.count - experts.routing.top_k)
        return self.parameter_count - idle

    def tensors(self) -> list[TensorSpec]:
        """Every tensor. A tied model's head is among them, as a second view of its embedding."""
        slices = self.embedding_slices(UNSPLIT)
        for layer in range(len(self.layers)):
            slices += self.layer_slices(layer, UNSPLIT)
        return [piece.tensor for piece in slices + self.head_slices(UNSPLIT)]

    def rank_vocab(self, tp: TPRank) -> range:
        """Equally long on every rank, so it may run past the vocabulary. Those rows are zero."""
        if tp.size == 1:
            return range(self.vocab)
        rows = _VOCAB_ALIGNMENT * math.ceil(self.vocab / tp.size / _VOCAB_ALIGNMENT)
        return range(tp.rank * rows, (tp.rank + 1) * rows)

    def embedding_slices(self, tp: TPRank) -> list[Slice]:
        shape = (self.vocab, self.hidden)
        modules = [Module("tokens", "embedding", shape, rows=self.rank_vocab(tp))]
        if self.learned_positions:
            modules.append(Module("positions", "embedding", (self.context, self.hidden)))
        if self.embedding_norm:
            modules.append(self.embedding_norm.module("embedding_norm", self.hidden))
        return _slices(modules, EMBEDDING, None, tp)

    def layer_slices(self, layer: int, tp: TPRank) -> list[Slice]:
        return _slices(self.layers[layer].modules(self.hidden, tp), layer_part(layer), layer, tp)

    def head_slices(self, tp: TPRank) -> list[Slice]:
        modules = [
            self.final_norm.module("final_norm", self.hidden),
            Module("logits", "head", (self.vocab, self.hidden), rows=self.rank_vocab(tp)),
        ]
        return _slices(modules, HEAD, None, tp)


def _slices(modules: list[Module], part: str, layer: int | None, tp: TPRank) -> list[Slice]:
    return [piece for module in modules for piece in module.slices(part, layer, tp.rank == 0)]
