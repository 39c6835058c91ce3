"""The dense blocks of the decoder: what a backend runs between attention and the collectives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardwright.kernels.operands import Linear, Norm
from shardwright.models.layout import RankLayout
from shardwright.models.spec import ModelSpec

T = TypeVar("T")


@dataclass(frozen=True)
class Block(Generic[T]):
    """Linear layers in a row. A pure function of its input, its weights and perhaps a residual."""

    name: str
    linears: tuple[Linear[T], ...]
    residual: bool = False


def layer_blocks(layout: RankLayout, part: Mapping[str, T]) -> list[Block[T]]:
    """The blocks before attention, after it, and the MLP, over the tensors of a layer's file."""
    spec = layout.spec
    attention_norm = norm(spec, part, "attention_norm")
    mlp_norm = attention_norm if spec.shared_norm else norm(spec, part, "mlp_norm")
    up = _linear(part, "up", norm=mlp_norm, activation=spec.activation, gated=spec.gated)
    return [
        Block("qkv", (_linear(part, "qkv", norm=attention_norm),)),
        Block("out", (_linear(part, "out"),), residual=layout.leads),
        # In a parallel layer the MLP adds to attention's partial sum, on every rank.
        Block("mlp", (up, _linear(part, "down")), residual=layout.leads or spec.parallel_residual),
    ]


def head_block(spec: ModelSpec, part: Mapping[str, T], embedding: Mapping[str, T]) -> Block[T]:
    weight = part["logits.weight"] if "logits.weight" in part else embedding["tokens.weight"]
    return Block("head", (Linear(weight, norm=norm(spec, part, "final_norm")),))


def norm(spec: ModelSpec, part: Mapping[str, T], module: str) -> Norm[T] | None:
    if f"{module}.weight" not in part:
        return None
    return Norm(part[f"{module}.weight"], part.get(f"{module}.bias"), spec.norm_eps)


def _linear(part: Mapping[str, T], module: str, **options: Any) -> Linear[T]:
    scale, bias = part.get(f"{module}.scale"), part.get(f"{module}.bias")
    return Linear(part[f"{module}.weight"], scale, bias, **options)
