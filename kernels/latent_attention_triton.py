"""Latent attention on a GPU. cuBLAS applies the up-projections, around paged attention."""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.attention import AttentionMetadata, LayerCache, Span, once_per_step
from shardwright.kernels.attention_triton import attend_cached
from shardwright.kernels.latent_attention import LatentAttention, per_head
from shardwright.kernels.latent_attention_prefill_triton import attend_expanded
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import PAGE
from shardwright.kernels.rowwise_triton import quantize

_PAGE = tl.constexpr(PAGE)
_MIN_EXPANDED = 1024  # tokens of a span. Each such span takes launches of its own


def attend(
    q: Tensor, kv: Tensor, metadata: AttentionMetadata, layer: LatentAttention, cache: LayerCache
) -> Tensor:
    heads, nope_dim, kv_rank = layer.key_up.shape
    tokens, rope_dim = len(q), kv.shape[1] - kv_rank
    rope_queries = q.new_empty(tokens, heads, rope_dim)
    _rotate_and_store_latent[tokens,](
        Q=q,
        KV=kv,
        RopeQueries=rope_queries,
        Cache=cache.kv,
        Scales=cache.scales,
        SlotMapping=metadata.slot_mapping[cache.group],
        CosSin=metadata.rotaries[layer.rope].cos_sin,
        NormWeight=layer.kv_norm.weight,
        eps=layer.kv_norm.eps,
        num_blocks=cache.kv.shape[2],
        BLOCK_STRIDE=cache.kv.stride(2),
        HEADS=heads,
        NOPE_DIM=nope_dim,
        ROPE_DIM=rope_dim,
        KV_RANK=kv_rank,
        INTERLEAVED=layer.interleaved_rope,
        BLOCK_H=triton.next_power_of_2(heads),
        BLOCK_R=triton.next_power_of_2(rope_dim),
        BLOCK_L=triton.next_power_of_2(kv_rank),
        **launch.pdl_options(),
    )
    q, (short, long) = q.view(tokens, heads, -1), _short_and_long(metadata)
    if not long:
        return _attend_absorbed(q, rope_queries, metadata, layer, cache).flatten(1)
    out = q.new_empty(tokens, heads, layer.value_up.shape[1])
    if short.spans:
        stop = short.spans[-1].row + short.spans[-1].length
        out[:stop] = _attend_absorbed(q[:stop], rope_queries, short, layer, cache)
    for span in long:
        rows = slice(span.row, span.row + span.length)
        out[rows] = attend_expanded(q[rows], rope_queries[rows], span, metadata, layer, cache)
    return out.flatten(1)


@once_per_step
def _short_and_long(metadata: AttentionMetadata) -> tuple[AttentionMetadata, list[Span]]:
    """The step without its long spans, and those."""
    short = [span for span in metadata.spans if span.length < _MIN_EXPANDED]
    long = [span for span in metadata.spans if span.length >= _MIN_EXPANDED]
    return replace(metadata, spans=short, memo={}), long


def _attend_absorbed(
    q: Tensor,
    rope_queries: Tensor,
    metadata: AttentionMetadata,
    layer: LatentAttention,
    cache: LayerCache,
) -> Tensor:
    queries = per_head(q[..., : layer.nope_dim], layer.key_up)
    latents = attend_cached(queries, metadata, layer.multi_query, cache, rope_queries=rope_queries)
    return per_head(latents, layer.value_up.mT)


@jit(do_not_specialize=["num_blocks"], do_not_specialize_on_alignment=["SlotMapping"])
def _rotate_and_store_latent(
    Q: Value, KV: Value, RopeQueries: Value, Cache: Value, Scales: Value, SlotMapping: Value,
    CosSin: Value, NormWeight: Value, eps: Value, num_blocks: Value, BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, NOPE_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, KV_RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_L: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One token: rope on its queries and its key, the latent's norm, and the write to the cache."""
    token = tl.program_id(0).to(tl.int64)
    head, feature = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_R)[None, :]
    in_key, cos_sin = feature < ROPE_DIM, CosSin + token * ROPE_DIM
    in_queries = (head < HEADS) & in_key
    pdl_wait(USE_PDL)
    q_at = Q + (token * HEADS + head) * (NOPE_DIM + ROPE_DIM) + NOPE_DIM
    queries = _rotate(q_at, feature, in_queries, cos_sin, ROPE_DIM, INTERLEAVED)
    tl.store(RopeQueries + (token * HEADS + head) * ROPE_DIM + feature, queries, in_queries)

    kv_at, column = KV + token * (KV_RANK + ROPE_DIM), tl.arange(0, BLOCK_L)[None, :]
    key = _rotate(kv_at + KV_RANK, feature, in_key, cos_sin, ROPE_DIM, INTERLEAVED)
    latent = tl.load(kv_at + column, column < KV_RANK, other=0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / KV_RANK + eps)
    latent *= tl.load(NormWeight + column, column < KV_RANK, other=0.0).to(tl.float32)
    slot = tl.load(SlotMapping + token).to(tl.int64)
    if Scales is not None:
        latent, latent_scale = quantize(latent, tl.max(tl.abs(latent)), Cache)
        key, key_scale = quantize(key, tl.max(tl.abs(key)), Cache)
        tl.store(Scales + slot, latent_scale)
        tl.store(Scales + num_blocks * _PAGE + slot, key_scale)
    target = Cache + slot // _PAGE * BLOCK_STRIDE + slot % _PAGE * (KV_RANK + ROPE_DIM)
    tl.store(target + column, latent.to(Cache.dtype.element_ty), column < KV_RANK)
    tl.store(target + KV_RANK + feature, key.to(Cache.dtype.element_ty), in_key)


@jit
def _rotate(
    X: Value, feature: Value, mask: Value, CosSin: Value, ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Value:  # fmt: skip
    """The result has its pairs by halves, whichever way the input has them."""
    PAIRS: tl.constexpr = ROPE_DIM // 2
    pair = feature % PAIRS
    first_at = X + (2 * pair if INTERLEAVED else pair)
    first = tl.load(first_at, mask, other=0.0).to(tl.float32)
    second = tl.load(first_at + (1 if INTERLEAVED else PAIRS), mask, other=0.0).to(tl.float32)
    cos, sin = tl.load(CosSin + pair), tl.load(CosSin + PAIRS + pair)
    return tl.where(feature < PAIRS, first * cos - second * sin, second * cos + first * sin)
