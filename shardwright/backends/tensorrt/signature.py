"""A block's inputs by name, and the file name that all blocks of the same form share."""

from typing import Protocol, TypeVar

from shardwright.models.blocks import Block, rank_blocks
from shardwright.models.layout import RankLayout
from shardwright.models.shards import Shard, rank_parts
from shardwright.quantization.scheme import Scheme
from shardwright.system.files import value_digest

PLANS = "plans"
INPUT, RESIDUAL, OUTPUT = "x", "residual", "y"


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


T = TypeVar("T", bound=Shaped)


def weights(block: Block[T]) -> dict[str, T]:
    named: dict[str, T] = {}
    for number, linear in enumerate(block.linears):
        operands = {"weight": linear.weight, "scale": linear.scale, "bias": linear.bias}
        operands["zero"] = linear.zero
        if linear.norm:
            operands |= {"norm_weight": linear.norm.weight, "norm_bias": linear.norm.bias}
        named |= {f"{key}{number}": value for key, value in operands.items() if value is not None}
    return named


def dtype_name(tensor: Shaped) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def logical_shape(tensor: Shaped) -> tuple[int, ...]:
    """A byte of int4 holds two columns."""
    *rows, columns = tensor.shape
    return (*rows, columns * (2 if dtype_name(tensor) == "uint8" else 1))


def output_width(block: Block[T]) -> int:
    return block.linears[-1].weight.shape[0]


def name(block: Block[T]) -> str:
    """With the suffix .onnx it is the block's graph, and with .plan its plan.

    Built engines have their files by these names, so a form must keep the name that it has. Within
    an engine, the types of a block's weights also say whether its inputs are rounded.
    """
    shapes = {key: (dtype_name(value), *value.shape) for key, value in weights(block).items()}
    forms = [(one.activation, one.gated, one.norm and one.norm.eps) for one in block.linears]
    return f"{block.name}-{value_digest([shapes, forms, block.residual])[:12]}"


def distinct_blocks(layout: RankLayout, scheme: Scheme) -> dict[str, Block[Shard]]:
    """One block of each form that a rank has, by name."""
    parts = {
        part: {shard.name: shard for shard in shards}
        for part, shards in rank_parts(layout, scheme).items()
    }
    return {name(block): block for block in rank_blocks(layout, scheme, parts)}
