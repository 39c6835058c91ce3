"""A model's canonical tensors. Each is a tuple of named axes, and the axes say how it splits."""

import math
from dataclasses import dataclass
from typing import Literal

from shardwright.models.spec import ModelSpec

Axis = Literal["hidden", "q", "kv", "mlp", "vocab", "head", "positions"]

EMBEDDING, HEAD = "embedding", "head"


@dataclass(frozen=True)
class Tensor:
    part: str
    """'embedding', 'layer-007' or 'head'. A rank keeps one file for each of its parts."""
    module: str
    kind: Literal["weight", "bias"]
    axes: tuple[Axis, ...]
    layer: int | None = None

    @property
    def name(self) -> str:
        return f"{self.part}.{self.module}.{self.kind}"

    @property
    def is_layer_matrix(self) -> bool:
        return self.layer is not None and len(self.axes) == 2

    def shape(self, spec: ModelSpec) -> tuple[int, ...]:
        return tuple(axis_size(spec, axis) for axis in self.axes)


def axis_size(spec: ModelSpec, axis: Axis) -> int:
    return {
        "hidden": spec.hidden,
        "q": spec.heads * spec.head_dim,
        "kv": spec.kv_heads * spec.head_dim,
        "mlp": spec.mlp_width,
        "vocab": spec.vocab,
        "head": spec.head_dim,
        "positions": spec.context,
    }[axis]


def layer_part(layer: int) -> str:
    return f"layer-{layer:03}"


def embedding_tensors(spec: ModelSpec) -> list[Tensor]:
    modules: _Modules = {"tokens": (("vocab", "hidden"), False)}
    if spec.learned_positions:
        modules["positions"] = (("positions", "hidden"), False)
    if spec.embedding_norm:
        modules["embedding_norm"] = (("hidden",), spec.norm == "layer")
    return _tensors(EMBEDDING, modules)


def layer_tensors(spec: ModelSpec, layer: int) -> list[Tensor]:
    modules: _Modules = {
        "attention_norm": (("hidden",), spec.norm == "layer"),
        "q": (("q", "hidden"), spec.qkv_bias),
        "k": (("kv", "hidden"), spec.qkv_bias),
        "v": (("kv", "hidden"), spec.qkv_bias),
        "out": (("hidden", "q"), spec.out_bias),
    }
    if spec.qk_norm:
        modules["q_norm"] = modules["k_norm"] = (("head",), False)
    if not spec.shared_norm:
        modules["mlp_norm"] = modules["attention_norm"]
    if spec.gated:
        modules["gate"] = (("mlp", "hidden"), spec.mlp_bias)
    modules["up"] = (("mlp", "hidden"), spec.mlp_bias)
    modules["down"] = (("hidden", "mlp"), spec.mlp_bias)
    return _tensors(layer_part(layer), modules, layer)


def head_tensors(spec: ModelSpec) -> list[Tensor]:
    modules: _Modules = {
        "final_norm": (("hidden",), spec.norm == "layer"),
        "logits": (("vocab", "hidden"), False),
    }
    return _tensors(HEAD, modules)


def model_tensors(spec: ModelSpec) -> list[Tensor]:
    """Every tensor. A tied model's head is among them, as a second view of its embedding."""
    layers = [tensor for layer in range(spec.layers) for tensor in layer_tensors(spec, layer)]
    return [*embedding_tensors(spec), *layers, *head_tensors(spec)]


def parameter_count(spec: ModelSpec) -> int:
    total = sum(math.prod(tensor.shape(spec)) for tensor in model_tensors(spec))
    return total - spec.tied * spec.vocab * spec.hidden


_Modules = dict[str, tuple[tuple[Axis, ...], bool]]  # name: (the weight's axes, has a bias)


def _tensors(part: str, modules: _Modules, layer: int | None = None) -> list[Tensor]:
    tensors = []
    for module, (axes, bias) in modules.items():
        tensors.append(Tensor(part, module, "weight", axes, layer))
        if bias:
            tensors.append(Tensor(part, module, "bias", axes[:1], layer))
    return tensors
