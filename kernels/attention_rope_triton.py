"""The first half of attention on a GPU: q/k norms, rope and the KV cache's write, in one kernel."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import PAGE
from shardwright.kernels.rowwise_triton import norm_multiplier, quantize

_PAGE = tl.constexpr(PAGE)
_BLOCK_H = 16


def cache_arguments(layer: Attention, cache: LayerCache) -> dict[str, Any]:
    """The keywords by which both attention kernels find their way in the cache."""
    _, kv_heads, num_blocks, _, head_dim = cache.kv.shape
    return {
        "Cache": cache.kv,
        "Scales": cache.scales,
        "num_blocks": num_blocks,
        # Strides are in units of PAGE values, so that the compiler sees the addresses' alignment.
        "head_stride": cache.kv.stride(1) // PAGE,
        "BLOCK_STRIDE": cache.kv.stride(2) // PAGE,
        "HEADS": layer.heads,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
        "BLOCK_D": max(16, 1 << (head_dim - 1).bit_length()),
        **launch.pdl_options(),
    }


def rotate_and_store(
    qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache
) -> Tensor:
    """Returns the queries, as [tokens, heads * head_dim]."""
    _, kv_heads, _, _, head_dim = cache.kv.shape
    queries = qkv.new_empty(len(qkv), layer.heads * head_dim)
    cos_sin, query_scales = (None, None) if layer.rope is None else metadata.rotaries[layer.rope]
    q_norm, k_norm = layer.q_norm, layer.k_norm
    _rotate_and_store[len(qkv), triton.cdiv(layer.heads + 2 * kv_heads, _BLOCK_H)](
        QKV=qkv,
        ROW_STRIDE=qkv.stride(0),
        V_FROM_K=layer.v_from_k,
        V_NORM_EPS=layer.v_norm_eps,
        Queries=queries,
        SlotMapping=metadata.slot_mapping[cache.group],
        CosSin=cos_sin,
        QueryScales=query_scales,
        ROTARY_DIM=0 if cos_sin is None else 2 * cos_sin.shape[-1],
        QNorm=q_norm.weight if q_norm else None,
        KNorm=k_norm.weight if k_norm else None,
        eps=q_norm.eps if q_norm else 0.0,
        UNIT_OFFSET=q_norm.unit_offset if q_norm else False,
        BLOCK_H=_BLOCK_H,
        **cache_arguments(layer, cache),
    )
    return queries


@jit(
    do_not_specialize=["num_blocks", "head_stride"], do_not_specialize_on_alignment=["SlotMapping"]
)
def _rotate_and_store(
    QKV: Value, Queries: Value, Cache: Value, Scales: Value, SlotMapping: Value, CosSin: Value,
    QueryScales: Value, QNorm: Value, KNorm: Value, eps: Value, num_blocks: Value,
    head_stride: Value, BLOCK_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    ROW_STRIDE: tl.constexpr, V_FROM_K: tl.constexpr, V_NORM_EPS: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_H of one token's q, k and v heads: their norms, rope, and the write to the cache."""
    PAIRS: tl.constexpr = ROTARY_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    feature = tl.arange(0, BLOCK_D)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (feature < HEAD_DIM)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    paired = tl.where(feature < PAIRS, feature + PAIRS, feature - PAIRS)
    source_head = tl.where(is_v, head - KV_HEADS, head) if V_FROM_K else head
    source = QKV + token * ROW_STRIDE + source_head * HEAD_DIM
    pdl_wait(USE_PDL)
    x = tl.load(source + feature, mask, other=0.0).to(tl.float32)
    x_paired = tl.load(source + paired, mask, other=0.0).to(tl.float32)
    if QNorm is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
        weights = tl.where(is_q, QNorm, KNorm)
        weight = norm_multiplier(tl.load(weights + feature, mask, other=0.0), UNIT_OFFSET)
        x = tl.where(is_v, x, x * rstd * weight)
        x_paired *= rstd * norm_multiplier(tl.load(weights + paired, mask, other=0.0), UNIT_OFFSET)
    if V_NORM_EPS is not None:
        x = tl.where(is_v, x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + V_NORM_EPS), x)
    if ROTARY_DIM > 0:
        rotates = feature < ROTARY_DIM
        angle = CosSin + token * ROTARY_DIM + feature % PAIRS
        cos, sin = tl.load(angle, rotates, other=1.0), tl.load(angle + PAIRS, rotates, other=0.0)
        x = tl.where(is_v, x, x * cos + x_paired * tl.where(feature < PAIRS, -sin, sin))
    query = x
    if QueryScales is not None:
        query *= tl.load(QueryScales + token)
    tl.store(Queries + (token * HEADS + head) * HEAD_DIM + feature, query, mask & is_q)

    cache_head = (head - HEADS).to(tl.int64)  # the keys' heads, then the values'
    slot = tl.load(SlotMapping + token).to(tl.int64)
    if Scales is not None:
        x, scale = quantize(x, tl.max(tl.abs(x), 1)[:, None], Cache)
        is_kv = (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
        tl.store(Scales + cache_head * num_blocks * _PAGE + slot, scale, is_kv)
    block_at = (cache_head * head_stride + slot // _PAGE * BLOCK_STRIDE) * _PAGE
    target = Cache + block_at + slot % _PAGE * HEAD_DIM + feature
    tl.store(target, x.to(Cache.dtype.element_ty), mask & (head >= HEADS))
