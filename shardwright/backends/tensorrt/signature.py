"""A block's inputs by name, and the file name that all blocks of the same form share."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from shardwright.models.blocks import rank_blocks
from shardwright.models.layout import RankLayout
from shardwright.models.ops import DenseBlock
from shardwright.models.scheme import Scheme
from shardwright.models.shards import Shard
from shardwright.system.files import value_digest

PLANS = "plans"
INPUT, RESIDUAL, OUTPUT = "x", "residual", "y"


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


T = TypeVar("T", bound=Shaped)


def weights(block: DenseBlock[T]) -> dict[str, T]:
    named: dict[str, T] = {}
    for number, linear in enumerate(block.linears.values()):
        operands = {"weight": linear.weight, "scale": linear.scale, "bias": linear.bias}
        operands["zero"] = linear.zero
        if linear.norm:
            operands |= {"norm_weight": linear.norm.weight, "norm_bias": linear.norm.bias}
        named |= {f"{key}{number}": value for key, value in operands.items() if value is not None}
    return named


def weight_types(block: DenseBlock[T]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and the shape that each of `weights` has in a graph, where int4 is not packed."""
    types = {key: (_dtype_name(value), tuple(value.shape)) for key, value in weights(block).items()}
    for number, linear in enumerate(block.linears.values()):
        types[f"weight{number}"] = linear.format.element, (linear.gemm.rows, linear.gemm.columns)
    return types


def output_width(block: DenseBlock[T]) -> int:
    *_, last = block.linears.values()
    return last.gemm.outputs


def name(block: DenseBlock[T]) -> str:
    """With the suffix .onnx it is the block's graph, and with .plan its plan.

    Built engines have their files by these names, so a form must keep the name that it has. What
    is the same throughout an engine, such as the kind of its norms, need not be part of it.
    """
    shapes = {key: (_dtype_name(value), *value.shape) for key, value in weights(block).items()}
    forms = [
        (one.activation, one.gated, one.norm and one.norm.eps) for one in block.linears.values()
    ]
    return f"{block.name}-{value_digest([shapes, forms, block.residual])[:12]}"


def as_built(block: DenseBlock[T], folder: Path) -> DenseBlock[T]:
    """The form that a rank has a graph for. One that wants a residual and gets none adds zeros.

    In engines of format 1, the first of several ranks has only graphs that add the residual.
    """
    exists = (folder / PLANS / f"{name(block)}.onnx").exists()
    return block if exists else replace(block, residual=True)


def distinct_blocks(layout: RankLayout, scheme: Scheme) -> dict[str, DenseBlock[Shard]]:
    """One block of each form that a rank has, by name."""
    return {name(block): block for block in rank_blocks(layout, scheme, lambda shard: shard)}


def _dtype_name(tensor: Shaped) -> str:
    return str(tensor.dtype).removeprefix("torch.")
