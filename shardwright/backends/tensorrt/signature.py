"""A block's inputs by name, and the file name that all blocks of the same form share."""

from pathlib import Path
from typing import Protocol, TypeVar

from shardwright.models.blocks import Block
from shardwright.pipelines.system.files import value_digest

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
        if linear.norm:
            operands |= {"norm_weight": linear.norm.weight, "norm_bias": linear.norm.bias}
        named |= {f"{name}{number}": value for name, value in operands.items() if value is not None}
    return named


def dtype_name(tensor: Shaped) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def logical_shape(tensor: Shaped) -> tuple[int, ...]:
    """A byte of int4 holds two columns."""
    *rows, columns = tensor.shape
    return (*rows, columns * (2 if dtype_name(tensor) == "uint8" else 1))


def output_width(block: Block[T]) -> int:
    return block.linears[-1].weight.shape[0]


def stem(folder: Path, block: Block[T]) -> Path:
    """With the suffix .onnx it is the block's graph, and with .plan its plan."""
    shapes = {name: (dtype_name(value), *value.shape) for name, value in weights(block).items()}
    forms = [(one.activation, one.gated, one.norm and one.norm.eps) for one in block.linears]
    return folder / PLANS / f"{block.name}-{value_digest([shapes, forms, block.residual])[:12]}"
