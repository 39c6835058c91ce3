"""Latent attention for a long span on a GPU: expand the latents, then FlashAttention-2.

With the up-projections absorbed, a query and a key meet over the latent's whole width, which at
the usual sizes is 3.4 times the arithmetic. So for many queries it pays to make each head's keys
and values. They are made for one segment of the context at a time, to keep the memory bounded.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, registry
from shardwright.kernels.attention import AttentionMetadata, LayerCache, Span
from shardwright.kernels.attention_triton import LOG2_E, Tiling
from shardwright.kernels.latent_attention import LatentAttention, read_cache
from shardwright.kernels.launch import Value, jit
from shardwright.kernels.operands import PAGE


def attend_expanded(
    q: Tensor,
    rope_queries: Tensor,
    span: Span,
    metadata: AttentionMetadata,
    layer: LatentAttention,
    cache: LayerCache,
) -> Tensor:
    """From the span's [tokens, heads, features] to float32 [tokens, heads, value_dim]."""
    heads, value_dim, kv_rank = layer.value_up.shape
    out = q.new_zeros(span.length, heads, value_dim, dtype=torch.float32)
    log_sums = out.new_full((span.length, heads), -1e30)
    sizes = {"NOPE_DIM": layer.nope_dim, "ROPE_DIM": rope_queries.shape[2], "VALUE_DIM": value_dim}
    is_roomy = registry.shared_memory_bytes(launch.capability()) >= 200 << 10
    if is_roomy and max(sizes.values()) * q.itemsize <= 256:
        tiling = Tiling(128, 64, num_warps=8)
    else:
        tiling = Tiling(32, 32, num_stages=1)
    # A segment of twice the span takes less memory than the absorbed form would.
    segment, length = 2 * span.length // PAGE * PAGE, span.position + span.length
    for start in range(0, length, segment):
        positions = range(start, min(start + segment, length))
        latents = read_cache(metadata, cache, span, positions, kv_rank, q.dtype)
        _attend_segment[triton.cdiv(span.length, tiling.block_m), heads](
            Q=q,
            RopeQueries=rope_queries,
            KV=latents[:, :kv_rank] @ layer.up.flatten(0, 1).T,
            RopeKeys=latents[:, kv_rank:],
            Out=out,
            LogSums=log_sums,
            scale=layer.scale,
            num_queries=span.length,
            num_keys=len(positions),
            first_position=span.position - start,
            HEADS=heads,
            ROPE_STRIDE=latents.stride(0),
            **sizes,
            **tiling.options,
        )
    return out


@jit(do_not_specialize=["num_queries", "num_keys", "first_position"])
def _attend_segment(
    Q: Value, RopeQueries: Value, KV: Value, RopeKeys: Value, Out: Value, LogSums: Value,
    scale: Value, num_queries: Value, num_keys: Value, first_position: Value, HEADS: tl.constexpr,
    ROPE_STRIDE: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Some queries of one head. `Out` and `LogSums` (in base 2) carry the softmax so far.

    Positions count from the segment's first key, so a query's may be negative.
    """
    head = tl.program_id(1)
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M  # the longest start first
    rows = first_row + tl.arange(0, BLOCK_M)
    at, is_query = rows.to(tl.int64) * HEADS + head, rows < num_queries
    q = _load_rows(Q + at * (NOPE_DIM + ROPE_DIM), is_query, NOPE_DIM)
    q_rope = _load_rows(RopeQueries + at * ROPE_DIM, is_query, ROPE_DIM)
    acc = _load_rows(Out + at * VALUE_DIM, is_query, VALUE_DIM)
    m_i, l_i = tl.load(LogSums + at, is_query, other=0.0), tl.full([BLOCK_M], 1.0, tl.float32)
    factor, position = scale * LOG2_E, first_position + first_row
    diagonal = tl.minimum(tl.maximum(position, 0), num_keys) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):  # the keys before the diagonal need no causal mask
        start = diagonal if masked else 0
        stop = tl.minimum(position + BLOCK_M, num_keys) if masked else diagonal
        for first in range(start, stop, BLOCK_N):
            keys = first + tl.arange(0, BLOCK_N)
            is_key = keys < num_keys if masked else tl.full([BLOCK_N], True, tl.int1)
            kv_at = KV + (keys.to(tl.int64) * HEADS + head) * (NOPE_DIM + VALUE_DIM)
            k = _load_rows(kv_at, is_key, NOPE_DIM)
            k_rope = _load_rows(RopeKeys + keys * ROPE_STRIDE, is_key, ROPE_DIM)
            v = _load_rows(kv_at + NOPE_DIM, is_key, VALUE_DIM)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if masked:
                visible = is_key[None, :] & (keys[None, :] <= first_position + rows[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            m_new = tl.maximum(m_i, tl.max(scores, 1) * factor)
            p, alpha = tl.exp2(scores * factor - m_new[:, None]), tl.exp2(m_i - m_new)
            m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)
            acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
    value = tl.arange(0, acc.shape[1])[None, :]
    out_at = Out + at[:, None] * VALUE_DIM + value
    tl.store(out_at, acc / l_i[:, None], is_query[:, None] & (value < VALUE_DIM))
    tl.store(LogSums + at, m_i + tl.log2(l_i), is_query)


@jit
def _load_rows(starts: Value, is_row: Value, WIDTH: tl.constexpr) -> Value:
    """Padded with zeros to a power of two, and to the least that `tl.dot` takes."""
    column = tl.arange(0, 16 if WIDTH < 16 else triton.next_power_of_2(WIDTH))[None, :]
    return tl.load(starts[:, None] + column, is_row[:, None] & (column < WIDTH), other=0.0)
