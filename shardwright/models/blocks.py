"""The dense blocks of the decoder: what a backend runs between attention and the collectives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardwright.formats.weights import WeightFormat
from shardwright.kernels.operands import Linear, Norm
from shardwright.models.layout import RankLayout
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import EMBEDDING, HEAD, layer_part
from shardwright.quantization.scheme import Scheme

T = TypeVar("T")


@dataclass(frozen=True)
class Block(Generic[T]):
    """Linear layers in a row. A pure function of its input, its weights and perhaps a residual."""

    name: str
    linears: tuple[Linear[T], ...]
    residual: bool = False


def layer_blocks(layout: RankLayout, scheme: Scheme, part: Mapping[str, T]) -> list[Block[T]]:
    """The blocks before attention, after it, and the MLP, over the tensors of a layer's file."""
    spec = layout.spec
    attention_norm = norm(spec, part, "attention_norm")
    mlp_norm = attention_norm if spec.shared_norm else norm(spec, part, "mlp_norm")
    up = _linear(
        spec, scheme, part, "up", norm=mlp_norm, activation=spec.activation, gated=spec.gated
    )
    return [
        Block("qkv", (_linear(spec, scheme, part, "qkv", norm=attention_norm),)),
        Block("out", (_linear(spec, scheme, part, "out"),), residual=layout.is_tp_rank0),
        # In a parallel layer the MLP adds to attention's partial sum, on every rank.
        Block(
            "mlp",
            (up, _linear(spec, scheme, part, "down")),
            residual=layout.is_tp_rank0 or spec.parallel_residual,
        ),
    ]


def head_block(
    spec: ModelSpec, scheme: Scheme, part: Mapping[str, T], embedding: Mapping[str, T]
) -> Block[T]:
    tied = {} if "logits.weight" in part else {"logits.weight": embedding["tokens.weight"]}
    final_norm = norm(spec, part, "final_norm")
    return Block("head", (_linear(spec, scheme, {**part, **tied}, "logits", norm=final_norm),))


def rank_blocks(
    layout: RankLayout, scheme: Scheme, parts: Mapping[str, Mapping[str, T]]
) -> list[Block[T]]:
    layers = (parts[layer_part(layer)] for layer in layout.layers)
    blocks = [block for part in layers for block in layer_blocks(layout, scheme, part)]
    if layout.last:
        blocks.append(head_block(layout.spec, scheme, parts[HEAD], parts.get(EMBEDDING, {})))
    return blocks


def norm(spec: ModelSpec, part: Mapping[str, T], module: str) -> Norm[T] | None:
    if f"{module}.weight" not in part:
        return None
    return Norm(part[f"{module}.weight"], part.get(f"{module}.bias"), spec.norm_eps)


def _linear(
    spec: ModelSpec, scheme: Scheme, part: Mapping[str, T], module: str, **options: Any
) -> Linear[T]:
    weight: Any = part[f"{module}.weight"]
    scale: Any = part.get(f"{module}.scale")
    zero, bias = (part.get(f"{module}.{kind}") for kind in ("zero", "bias"))
    stored = WeightFormat(spec.dtype)
    if scale is not None:
        element: Any = scheme.format
        group = weight.shape[1] * scheme.values_per_byte // scale.shape[1]
        activations = element if scheme.quantizes_activations else None
        stored = WeightFormat(
            element,
            group if scale.shape[1] > 1 else None,
            spec.dtype,
            zero is not None,
            activations,
        )
    return Linear(weight, stored, scale, bias, zero=zero, **options)
