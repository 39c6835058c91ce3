"""Paged attention on a GPU: one kernel applies rope and writes the KV cache, another attends.

The second is FlashAttention (Dao et al., 2022). Decodes split their keys, as in Flash-Decoding.
"""

from functools import cache as memoize
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, registry
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache, once_per_step
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import PAGE
from shardwright.kernels.rowwise_triton import norm_multiplier, quantize
from shardwright.kernels.transfer import upload

_PAGE = tl.constexpr(PAGE)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_SPLITS = 64
_HEADS_A_PROGRAM = 16


class Tiling(NamedTuple):
    block_m: int
    """Query rows: tokens times the query heads of one KV head."""
    block_n: int
    """Keys. It divides PAGE."""
    num_warps: int = 4
    num_stages: int = 3


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache) -> Tensor:
    _, kv_heads, num_blocks, _, head_dim = cache.kv.shape
    block_d = max(16, triton.next_power_of_2(head_dim))
    queries = qkv.new_empty(len(qkv), layer.heads * head_dim)
    out = torch.empty_like(queries)
    shared = {
        "Queries": queries,
        "Cache": cache.kv,
        "Scales": cache.scales,
        "num_blocks": num_blocks,
        # Strides are in units of PAGE values, so that the compiler sees the addresses' alignment.
        "head_stride": cache.kv.stride(1) // PAGE,
        "BLOCK_STRIDE": cache.kv.stride(2) // PAGE,
        "HEADS": layer.heads,
        "KV_HEADS": kv_heads,
        "HEAD_DIM": head_dim,
        "BLOCK_D": block_d,
        **launch.pdl_options(),
    }
    _rotate_and_store[len(qkv), triton.cdiv(layer.heads + 2 * kv_heads, _HEADS_A_PROGRAM)](
        QKV=qkv,
        SlotMapping=metadata.slot_mapping[cache.group],
        BLOCK_H=_HEADS_A_PROGRAM,
        **_rope_and_norms(metadata, layer),
        **shared,
    )

    block_table = metadata.block_table[cache.group]
    shared |= {
        "Out": out,
        "BlockTable": block_table,
        "table_width": block_table.shape[1],
        "ReqIndices": metadata.req_indices,
        "Positions": metadata.positions,
        "Alibi": layer.alibi,
        "scale": layer.scale,
        "WINDOW": layer.window,
        "SOFTCAP": layer.softcap,
    }
    group, num_decodes = layer.heads // kv_heads, metadata.num_decodes
    decode, prefill = _tilings(block_d, qkv.dtype.itemsize, triton.next_power_of_2(group))
    if num_decodes:
        splits = min(_MAX_SPLITS, max(1, 2 * launch.num_sms() // (num_decodes * kv_heads)))
        partial, counters = _split_scratch(qkv.device, decode.block_m, block_d)
        _attend[num_decodes, kv_heads, splits](
            Tiles=None, Partial=partial, Counters=counters, **_options(decode), **shared
        )
    if len(metadata.spans) > num_decodes:
        tiles = _prefill_tiles(metadata, prefill.block_m // group)
        _attend[len(tiles), kv_heads, 1](
            Tiles=tiles, Partial=None, Counters=None, **_options(prefill), **shared
        )
    return out


def _rope_and_norms(metadata: AttentionMetadata, layer: Attention) -> dict[str, Any]:
    cos_sin, query_scales = (None, None) if layer.rope is None else metadata.rotaries[layer.rope]
    q_norm, k_norm = layer.q_norm, layer.k_norm
    return {
        "CosSin": cos_sin,
        "QueryScales": query_scales,
        "ROTARY_DIM": 0 if cos_sin is None else 2 * cos_sin.shape[-1],
        "QNorm": q_norm.weight if q_norm else None,
        "KNorm": k_norm.weight if k_norm else None,
        "eps": q_norm.eps if q_norm else 0.0,
        "UNIT_OFFSET": q_norm.unit_offset if q_norm else False,
    }


@memoize
def _tilings(block_d: int, itemsize: int, group: int) -> tuple[Tiling, Tiling]:
    """For decodes and for prefills. Wider heads get smaller tiles, to fit in shared memory."""
    head_bytes = block_d * itemsize
    if head_bytes <= 256:
        decode, prefill = Tiling(16, 64), Tiling(128, 64, num_warps=8)
    elif head_bytes > 512:
        decode = prefill = Tiling(16, 16, num_stages=2)
    elif itemsize == 4:  # no tensor cores, so registers are the limit
        decode, prefill = Tiling(16, 32), Tiling(32, 32)
    elif registry.shared_memory_bytes(launch.capability()) >= 200 << 10:
        decode, prefill = Tiling(16, 32), Tiling(128, 64, num_warps=8, num_stages=2)
    else:
        decode, prefill = Tiling(16, 32), Tiling(64, 32, num_stages=2)
    return (
        decode._replace(block_m=max(decode.block_m, group)),
        prefill._replace(block_m=max(prefill.block_m, group)),
    )


def _options(tiling: Tiling) -> dict[str, int]:
    return {
        "BLOCK_M": tiling.block_m,
        "BLOCK_N": tiling.block_n,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
    }


@once_per_step
def _prefill_tiles(metadata: AttentionMetadata, tokens: int) -> Tensor:
    """[tiles, 2]: first row and count. A span's later tiles read more keys, so they start first."""
    tiles = [
        (span.row + start, min(tokens, span.length - start))
        for span in metadata.spans[metadata.num_decodes :]
        for start in range(0, span.length, tokens)
    ]
    return upload(torch.tensor(tiles[::-1], dtype=torch.int32), metadata.positions.device)


@memoize
def _split_scratch(device: torch.device, block_m: int, block_d: int) -> tuple[Tensor, Tensor]:
    """Room for each split's acc, m_i and l_i, and counters that every launch leaves at zero."""
    programs = 2 * launch.num_sms()
    partial = torch.empty(programs, block_m * (block_d + 2), dtype=torch.float32, device=device)
    return partial, torch.zeros(programs, dtype=torch.int32, device=device)


@jit(
    do_not_specialize=["num_blocks", "head_stride"], do_not_specialize_on_alignment=["SlotMapping"]
)
def _rotate_and_store(
    QKV: Value, Queries: Value, Cache: Value, Scales: Value, SlotMapping: Value, CosSin: Value,
    QueryScales: Value, QNorm: Value, KNorm: Value, eps: Value, num_blocks: Value,
    head_stride: Value, BLOCK_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, UNIT_OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK_H of one token's q, k and v heads: the q/k norm, rope, and the write to the cache."""
    PAIRS: tl.constexpr = ROTARY_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    feature = tl.arange(0, BLOCK_D)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (feature < HEAD_DIM)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    paired = tl.where(feature < PAIRS, feature + PAIRS, feature - PAIRS)
    source = QKV + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    pdl_wait(USE_PDL)
    x = tl.load(source + feature, mask, other=0.0).to(tl.float32)
    x_paired = tl.load(source + paired, mask, other=0.0).to(tl.float32)
    if QNorm is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_DIM + eps)
        weights = tl.where(is_q, QNorm, KNorm)
        weight = norm_multiplier(tl.load(weights + feature, mask, other=0.0), UNIT_OFFSET)
        x = tl.where(is_v, x, x * rstd * weight)
        x_paired *= rstd * norm_multiplier(tl.load(weights + paired, mask, other=0.0), UNIT_OFFSET)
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


@jit(
    do_not_specialize=["num_blocks", "head_stride", "table_width"],
    do_not_specialize_on_alignment=["BlockTable", "ReqIndices", "Positions"],
)
def _attend(
    Queries: Value, Out: Value, Cache: Value, Scales: Value, BlockTable: Value, ReqIndices: Value,
    Positions: Value, Alibi: Value, Tiles: Value, Partial: Value, Counters: Value, scale: Value,
    num_blocks: Value, head_stride: Value, table_width: Value, BLOCK_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is some tokens of one sequence, each with all the query heads of one KV head.

    With no `Tiles`, a tile is one decode, and several programs split its keys.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if Tiles is None:
        row, count = tile, 1
    else:
        row, count = tl.load(Tiles + 2 * tile), tl.load(Tiles + 2 * tile + 1)
    position = tl.load(Positions + row)
    block_table = BlockTable + tl.load(ReqIndices + row).to(tl.int64) * table_width
    length = position + count
    start = tl.maximum(position + 1 - WINDOW, 0) // _PAGE * _PAGE if WINDOW > 0 else 0
    split_size = tl.cdiv(tl.cdiv(length - start, _PAGE), tl.num_programs(2)) * _PAGE
    splits = tl.cdiv(length - start, split_size)
    pdl_wait(USE_PDL)  # the previous kernel writes only the queries and the cache
    if split >= splits:
        return

    rows, feature = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = (rows // GROUP)[:, None], (kv_head * GROUP + rows % GROUP)[:, None]
    offsets = ((row + token).to(tl.int64) * HEADS + head) * HEAD_DIM + feature
    mask = (token < count) & (feature < HEAD_DIM)
    q = tl.load(Queries + offsets, mask, other=0.0)
    # An 8-bit cache converts to float16 several times faster than to bfloat16. GAIN keeps the
    # scaled softmax weights within float16's normal range.
    GAIN: tl.constexpr = 1.0 if Scales is None else 128.0
    if Scales is not None and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)
    k_head, v_head = kv_head.to(tl.int64), (KV_HEADS + kv_head).to(tl.int64)
    K, V = Cache + k_head * head_stride * _PAGE, Cache + v_head * head_stride * _PAGE
    # Online softmax in base 2: m_i is a row's running maximum, and l_i its running sum.
    m_i, l_i = tl.full([BLOCK_M], -1.0e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    start += split * split_size
    for first in range(start, tl.minimum(start + split_size, length), BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        block = tl.load(block_table + first // _PAGE).to(tl.int64)
        in_block = tl.arange(0, BLOCK_N) if BLOCK_N == _PAGE else keys - first // _PAGE * _PAGE
        kv_offsets = block * (BLOCK_STRIDE * _PAGE) + (in_block[:, None] * HEAD_DIM + feature)
        written = (keys < length)[:, None] & (feature < HEAD_DIM)
        k = tl.load(K + kv_offsets, written, other=0.0)
        v = tl.load(V + kv_offsets, written, other=0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * (scale * _LOG2_E)
        if Scales is not None:
            k_scales = Scales + (k_head * num_blocks + block) * _PAGE + in_block
            scores *= tl.load(k_scales, keys < length, other=0.0)[None, :]
        if SOFTCAP is not None:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            cap = SOFTCAP * _LOG2_E
            scores = cap - 2 * cap / (tl.exp2(tl.minimum(scores * (2 / SOFTCAP), 64.0)) + 1)
        if Alibi is not None:
            scores += tl.load(Alibi + head * table_width * _PAGE + keys[None, :]) * _LOG2_E
        distance = position + token - keys[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
        scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        p, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)
        if Scales is not None:
            v_scales = Scales + (v_head * num_blocks + block) * _PAGE + in_block
            p *= GAIN * tl.load(v_scales, keys < length, other=0.0)[None, :]
        acc = tl.dot(p.to(q.dtype), v.to(q.dtype), acc * alpha[:, None], input_precision="ieee")

    if Tiles is None:  # noqa: SIM102  (settled when the kernel is compiled)
        if splits > 1:
            # Each split stores its part, and the last to finish merges them in a fixed order.
            PART: tl.constexpr = BLOCK_M * (BLOCK_D + 2)
            owner = tile * KV_HEADS + kv_head
            parts, used = Partial + owner * tl.num_programs(2) * PART, rows < GROUP
            acc_at, m_at = rows[:, None] * BLOCK_D + feature, BLOCK_M * BLOCK_D + rows
            tl.store(parts + split * PART + acc_at, acc, mask)
            tl.store(parts + split * PART + m_at, m_i, used)
            tl.store(parts + split * PART + m_at + BLOCK_M, l_i, used)
            if not launch.arrives_last(Counters + owner, splits):
                return
            m_i, l_i = tl.full([BLOCK_M], -1.0e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
            acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
            for other in tl.range(splits, loop_unroll_factor=4):
                part = parts + other * PART
                m_part = tl.load(part + m_at, used, other=0.0, cache_modifier=".cg")
                l_part = tl.load(part + m_at + BLOCK_M, used, other=1.0, cache_modifier=".cg")
                acc_part = tl.load(part + acc_at, mask, other=0.0, cache_modifier=".cg")
                m_new = tl.maximum(m_i, m_part)
                alpha, beta = tl.exp2(m_i - m_new), tl.exp2(m_part - m_new)
                m_i, l_i = m_new, l_i * alpha + l_part * beta
                acc = acc * alpha[:, None] + acc_part * beta[:, None]
    tl.store(Out + offsets, acc / tl.maximum(l_i * GAIN, 1e-30)[:, None], mask)
