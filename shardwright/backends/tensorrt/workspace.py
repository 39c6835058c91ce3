"""The workspace that a rank's plans share: what the planner counts, and the builder's limit."""

from shardwright.backends.tensorrt import signature
from shardwright.engines.manifest import Blueprint
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import Gemm
from shardwright.models.blocks import rank_gemms
from shardwright.models.layout import RankLayout
from shardwright.models.ops import DenseBlock
from shardwright.models.shards import Shard

_MATMUL_SCRATCH = 16 << 20
_ALIGNMENT = 4
_ONNX_RUNTIME = 70_000_000


def rank_bytes(blueprint: Blueprint, layout: RankLayout) -> int:
    dtype, tokens = blueprint.spec.dtype, blueprint.limits.max_batch_tokens
    blocks = signature.distinct_blocks(layout, blueprint.scheme).values()
    return max(block_bytes(block, dtype, tokens) for block in blocks)


def block_bytes(block: DenseBlock[Shard], dtype: str, tokens: int) -> int:
    """TensorRT may hold the temporaries of all of a block's layers at once."""
    item = ITEM_BYTES[dtype]
    return sum(_linear_bytes(linear.gemm, item, tokens) for linear in block.linears.values())


def stand_in_bytes(blueprint: Blueprint, layout: RankLayout, tokens: int) -> int:
    """The host memory of ONNX Runtime, which widens one matrix at a time to float32."""
    gemms = rank_gemms(layout, blueprint.scheme)
    return _ONNX_RUNTIME + max(2 * 4 * gemm.rows * (gemm.columns + tokens) for gemm in gemms)


def _linear_bytes(gemm: Gemm, item: int, tokens: int) -> int:
    rows, columns, matrix_copies = gemm.rows, gemm.columns, 0
    if gemm.format.activations:  # the quantized input, and the product before its scales
        token = columns + item * rows
    else:  # the input, the halves before gating, and the matrix dequantized
        token = item * columns + (4 * rows if gemm.gated else 0)
        matrix_copies = 1 if gemm.format.is_quantized else 0
    if rows % _ALIGNMENT or columns % _ALIGNMENT:  # the matmul then works on padded copies
        token += item * (rows + columns)
        matrix_copies += 1
    return _MATMUL_SCRATCH + tokens * token + matrix_copies * item * rows * columns
