"""Attention on a CPU. Decoding one token is bound by dispatch, so it takes few operators."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import attention as plain
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache, once_per_step
from shardwright.kernels.operands import PAGE


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache) -> Tensor:
    """It may overwrite `qkv`."""
    slots = _direct_slots(qkv, metadata, layer, cache)
    if slots is None:
        return plain.attend(qkv, metadata, layer, cache)
    kv, heads = cache.kv, layer.heads
    _, kv_heads, _, _, head_dim = kv.shape
    head_stride = kv.stride(1)
    if layer.rope is not None:
        rotation = _rotation_matrix(metadata, layer.rope)
        rotary = qkv.as_strided((heads + kv_heads, rotation.shape[0]), (head_dim, 1))
        rotary.copy_(torch.mm(rotary.float(), rotation))

    def cached(first_head: int, count: int, slots: range) -> Tensor:
        start = kv.storage_offset() + first_head * head_stride + slots.start * head_dim
        return kv.as_strided((1, count, len(slots), head_dim), (0, head_stride, head_dim, 1), start)

    new_at = qkv.storage_offset() + heads * head_dim
    new = qkv.as_strided((2 * kv_heads, 1, head_dim), (head_dim, 0, 1), new_at)
    cached(0, 2 * kv_heads, slots[-1:]).copy_(new)
    # GQA packing: the query heads of one KV head take the place of SDPA's query tokens.
    group = heads // kv_heads
    queries = qkv.as_strided((1, kv_heads, group, head_dim), (0, group * head_dim, head_dim, 1))
    keys, values = cached(0, kv_heads, slots), cached(kv_heads, kv_heads, slots)
    return F.scaled_dot_product_attention(queries, keys, values, scale=layer.scale).reshape(1, -1)


def _direct_slots(
    qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache
) -> range | None:
    """The slots that a step's only token sees, if SDPA can read them in place with no gather."""
    if cache.scales is not None or layer.alibi is not None or layer.q_norm or layer.softcap:
        return None
    if layer.rope is not None and metadata.rotaries[layer.rope].query_scales is not None:
        return None
    if layer.output_gate or layer.v_from_k or layer.v_norm_eps or layer.sinks is not None:
        return None
    if not (qkv.is_contiguous() and cache.kv.is_contiguous()):
        return None
    return consecutive_slots(metadata, cache.group, layer.window)


@once_per_step
def consecutive_slots(metadata: AttentionMetadata, group: int, window: int) -> range | None:
    if len(metadata.positions) > 1:
        return None
    (span,) = metadata.spans
    first = plain.first_visible(span.position, window)
    row = metadata.block_table[group][span.req_index]
    blocks = row[first // PAGE : span.position // PAGE + 1].tolist()
    if blocks != list(range(blocks[0], blocks[0] + len(blocks))):
        return None
    return range(blocks[0] * PAGE + first % PAGE, blocks[-1] * PAGE + span.position % PAGE + 1)


@once_per_step
def _rotation_matrix(metadata: AttentionMetadata, rope: int) -> Tensor:
    """[rotary_dim, rotary_dim]: the first token's rope, as one matmul."""
    cos, signed_sin = (factors[0, 0] for factors in plain.rotate_half_factors(metadata, rope))
    return cos.diag() + signed_sin.diag().roll(len(cos) // 2, 0)
