"""A layer's attention over whole windows of tokens, with no scheduler. Calibration runs it."""

import math

import torch
from torch import Tensor

from shardwright.kernels.attention import Attention, AttentionMetadata, Span
from shardwright.kernels.operands import PAGE
from shardwright.kernels.suite import kernels_for
from shardwright.models.ops import PagedAttention
from shardwright.runtime import positions


def attend_windows(qkv: Tensor, op: PagedAttention[Tensor], length: int) -> Tensor:
    """`qkv` is [windows * length, q + k + v], and each window is a sequence of its own."""
    windows, pages = len(qkv) // length, math.ceil(length / PAGE)
    with qkv.device:
        table = torch.arange(windows * pages, dtype=torch.int32).view(windows, -1)
        places = torch.arange(length, dtype=torch.int32).repeat(windows)
        req_indices = torch.arange(windows, dtype=torch.int32).repeat_interleave(length)
        spans = [Span(req_index * length, length, req_index, 0) for req_index in range(windows)]
        metadata = AttentionMetadata(
            places, req_indices, req_indices * pages * PAGE + places, table, 0, spans
        )
        if op.rope:
            frequencies = torch.tensor(op.rope.frequencies(length))
            metadata.cos_sin = positions.cos_sin(op.rope, frequencies, places)
            metadata.query_scales = positions.query_scales(op.rope, places)
    cache = qkv.new_empty(2, op.cache.kv_heads, windows * pages * PAGE, op.cache.head_dim)
    alibi = positions.alibi_biases(op.alibi, pages * PAGE).to(qkv.device) if op.alibi else None
    layer = Attention(op.heads, cache, None, op.scale, op.cache.window, alibi, op.q_norm, op.k_norm)
    return kernels_for(qkv.device).attend(qkv, metadata, layer)
