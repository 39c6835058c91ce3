"""Attention on a CPU. A step of one token is bound by the number of operators, so it takes few."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import attention as plain
from shardwright.kernels.attention import Attention, AttentionMetadata


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention) -> Tensor:
    """It may overwrite `qkv`."""
    extras = layer.cache_scales, layer.alibi, layer.q_norm, metadata.query_scales
    cells = metadata.lone_history
    if cells is None or any(extra is not None for extra in extras) or not qkv.is_contiguous():
        return plain.attend(qkv, metadata, layer)
    cache, heads = layer.cache, layer.heads
    _, kv_heads, capacity, size = cache.shape
    if metadata.cos_sin is not None:
        turn = metadata.rotation_matrix
        rotary = qkv.as_strided((heads + kv_heads, turn.shape[0]), (size, 1))
        rotary.copy_(torch.mm(rotary.float(), turn))

    def cached(head: int, count: int, seen: range) -> Tensor:
        start = cache.storage_offset() + (head * capacity + seen.start) * size
        return cache.as_strided((1, count, len(seen), size), (0, capacity * size, size, 1), start)

    new = qkv.as_strided((2 * kv_heads, 1, size), (size, 0, 1), qkv.storage_offset() + heads * size)
    cached(0, 2 * kv_heads, cells[-1:]).copy_(new)
    # The heads that share a KV head stand where a longer span's tokens would.
    group, seen = heads // kv_heads, cells[-layer.window :]
    queries = qkv.as_strided((1, kv_heads, group, size), (0, group * size, size, 1))
    keys, values = cached(0, kv_heads, seen), cached(kv_heads, kv_heads, seen)
    return F.scaled_dot_product_attention(queries, keys, values, scale=layer.scale).reshape(1, -1)
