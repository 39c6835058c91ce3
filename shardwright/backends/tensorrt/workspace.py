"""The workspace that a rank's plans share: what the planner counts, and the builder's limit."""

from shardwright.backends.tensorrt import signature
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import Linear
from shardwright.models.blocks import Block
from shardwright.models.layout import RankLayout
from shardwright.models.shards import Shard

_MATMUL_SCRATCH = 16 << 20
_ALIGNMENT = 4
_ONNX_RUNTIME = 70_000_000


def rank_bytes(blueprint: Blueprint, layout: RankLayout) -> int:
    dtype, tokens = blueprint.spec.dtype, blueprint.limits.max_batch_tokens
    blocks = signature.distinct_blocks(layout, blueprint.scheme).values()
    return max(block_bytes(block, dtype, tokens) for block in blocks)


def block_bytes(block: Block[Shard], dtype: str, tokens: int) -> int:
    """TensorRT may hold the temporaries of all of a block's layers at once."""
    return sum(_linear_bytes(linear, ITEM_BYTES[dtype], tokens) for linear in block.linears)


def stand_in_bytes(blueprint: Blueprint, layout: RankLayout, tokens: int) -> int:
    """The host memory of ONNX Runtime, which widens one matrix at a time to float32."""
    blocks = signature.distinct_blocks(layout, blueprint.scheme).values()
    shapes = (signature.logical_shape(one.weight) for block in blocks for one in block.linears)
    return _ONNX_RUNTIME + max(2 * 4 * rows * (columns + tokens) for rows, columns in shapes)


def _linear_bytes(linear: Linear[Shard], item: int, tokens: int) -> int:
    rows, columns = signature.logical_shape(linear.weight)
    if linear.format.activations:  # the rounded input, and the product before its scales
        token, copies = columns + item * rows, 0
    else:  # the input, the halves before gating, and the matrix dequantized
        token, copies = item * columns + 4 * rows * linear.gated, int(linear.scale is not None)
    if rows % _ALIGNMENT or columns % _ALIGNMENT:  # the matmul then works on padded copies
        token, copies = token + item * (rows + columns), copies + 1
    return _MATMUL_SCRATCH + tokens * token + copies * item * rows * columns
