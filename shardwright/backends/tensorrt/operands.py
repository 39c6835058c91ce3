"""A block's torch tensors as its graph takes them."""

from torch import Tensor

from shardwright.backends.tensorrt import signature
from shardwright.backends.tensorrt.signature import INPUT, RESIDUAL
from shardwright.models.ops import DenseBlock


def weights(block: DenseBlock[Tensor]) -> dict[str, Tensor]:
    """Our int4 is stored as q + 8, and ONNX's as two's complement."""
    types = signature.weight_types(block)
    return {
        name: tensor ^ 0x88 if types[name][0] == "int4" else tensor
        for name, tensor in signature.weights(block).items()
    }


def activations(block: DenseBlock[Tensor], x: Tensor, residual: Tensor | None) -> dict[str, Tensor]:
    if not block.residual:
        return {INPUT: x.contiguous()}
    if residual is None:
        residual = x.new_zeros(len(x), signature.output_width(block))
    return {INPUT: x.contiguous(), RESIDUAL: residual.contiguous()}
