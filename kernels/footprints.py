"""The memory that each kind of linear kernel takes, and the constants that decide it."""

import math
from typing import Any

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import Gemm, RoutedExperts

MAX_SPLITS = 8
"""Of split-K."""

CPU_TILE = 96
"""The output features whose sums stay in a CPU's registers."""

CPU_WIDENED_VALUES = 1 << 19
"""The weights that a CPU dequantizes at a time, so that they are still in cache when used."""


def max_splits(gemm: Gemm) -> int:
    """A stack of experts fills the GPU with no split-K."""
    return 1 if gemm.experts else MAX_SPLITS


def _output_bytes(gemm: Gemm, tokens: int) -> int:
    return tokens * gemm.outputs * ITEM_BYTES[gemm.dtype]


def _normed_bytes(gemm: Gemm, tokens: int) -> int:
    return tokens * gemm.columns * ITEM_BYTES[gemm.dtype] if gemm.normed else 0


def _quantized_input_bytes(gemm: Gemm, tokens: int) -> int:
    return tokens * (gemm.columns + 4)


def direct_bytes(gemm: Gemm, tokens: int) -> int:
    return _normed_bytes(gemm, tokens) + _output_bytes(gemm, tokens)


def split_k_bytes(gemm: Gemm, tokens: int) -> int:
    """Only a layer of few tiles is split, which bounds the float32 partial sums."""
    partial_sums = min(4 * MAX_SPLITS * (tokens + 256) * (gemm.rows + 128), 32 << 20)
    inputs = max(_normed_bytes(gemm, tokens), _quantized_input_bytes(gemm, tokens))
    return inputs + partial_sums + _output_bytes(gemm, tokens)


def cublas_bytes(gemm: Gemm, tokens: int) -> int:
    """While it multiplies, or while a gated epilogue writes an output of its own."""
    item = ITEM_BYTES[gemm.dtype]
    expanded = gemm.rows * gemm.columns * item if gemm.format.is_quantized else 0
    output = _output_bytes(gemm, tokens) if gemm.gated else 0
    return tokens * gemm.rows * item + max(_normed_bytes(gemm, tokens) + expanded, output)


def scaled_product_bytes(gemm: Gemm, tokens: int) -> int:
    product = tokens * gemm.rows * ITEM_BYTES[gemm.dtype]
    output = _output_bytes(gemm, tokens) if gemm.gated else 0
    return _quantized_input_bytes(gemm, tokens) + product + output


def wide_product_bytes(gemm: Gemm, tokens: int) -> int:
    product = tokens * gemm.rows * 4
    return _quantized_input_bytes(gemm, tokens) + product + _output_bytes(gemm, tokens)


def grouped_bytes(op: RoutedExperts[Any], tokens: int) -> int:
    """Routed experts on a GPU: the router's tensors, and a row for each pair in both layers."""
    up, down = (stack.gemm for stack in op.stacks)
    pairs = tokens * op.routing.top_k
    normed = tokens * up.columns * ITEM_BYTES[up.dtype]
    routes = 4 * (tokens * (op.count + 1 + len(op.own)) + 4 * pairs)
    routing = normed + 4 * tokens * up.columns
    inner = _output_bytes(up, pairs) + _quantized_input_bytes(down, pairs)
    return normed + routes + max(routing, max(inner, normed) + _output_bytes(down, pairs))


def router_extra_bytes(op: RoutedExperts[Any]) -> int:
    """A copy in 16 bits, on a GPU."""
    return 2 * op.router.gemm.rows * op.router.gemm.columns


def cpu_bytes(gemm: Gemm, tokens: int) -> int:
    """In float32: the input and its rounding, a block of weights, the product and its epilogue."""
    widened = 2 * max(CPU_WIDENED_VALUES, CPU_TILE * gemm.columns)
    return 4 * (tokens * (3 * gemm.columns + 2 * gemm.rows) + widened)


def bag_extra_bytes(gemm: Gemm) -> int:
    """The last tile's padding, and for each row of a tile an index, a factor and a trailer."""
    tiles = math.ceil(gemm.rows / CPU_TILE)
    padding = (tiles * CPU_TILE - gemm.rows) * ITEM_BYTES[gemm.format.storage]
    trailer = 8 if gemm.format.is_quantized else 0
    return gemm.columns * (padding + tiles * (8 + trailer)) + 4 * gemm.rows


def int4pack_extra_bytes(gemm: Gemm) -> int:
    """A second copy, with a scale and an offset for each group. Long steps use the stored one."""
    return gemm.rows * (gemm.columns // 2 + 4 * gemm.columns // gemm.group_size)
