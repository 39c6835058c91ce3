"""Paged attention on a GPU: one kernel rotates and stores, another attends."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch
from shardwright.kernels.attention import Attention, AttentionMetadata
from shardwright.kernels.launch import Value, pdl_wait, jit
from shardwright.kernels.operands import PAGE
from shardwright.kernels.rowwise_triton import quantize
from shardwright.kernels.transfer import upload

_PAGE = tl.constexpr(PAGE)
_LOG2_E = tl.constexpr(1.4426950408889634)
_MOST_SPLITS = 64


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention) -> Tensor:
    tokens, (_, kv_heads, cells, size) = len(qkv), layer.cache.shape
    queries, out = (
        qkv.new_empty(tokens, layer.heads * size),
        qkv.new_empty(tokens, layer.heads * size),
    )
    shape = {
        "HEADS": layer.heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "WIDE": max(16, triton.next_power_of_2(size)),
    }
    stored = (layer.cache, layer.cache_scales, cells // PAGE)
    q_norm, k_norm = layer.q_norm, layer.k_norm
    norms = (q_norm.weight, k_norm.weight, q_norm.eps) if q_norm and k_norm else (None, None, 0.0)
    rotary = 0 if metadata.cos_sin is None else metadata.cos_sin.shape[-1]
    _rotate_and_store[tokens, triton.cdiv(layer.heads + 2 * kv_heads, 16)](
        qkv, queries, *stored, metadata.slot_mapping, metadata.cos_sin, metadata.query_scales,
        *norms,
        PAIRS=rotary, BLOCK=16, **shape, **launch.pdl_options(),
    )  # fmt: skip

    group = layer.heads // kv_heads
    common = (
        queries,
        out,
        *stored,
        metadata.block_table,
        metadata.req_indices,
        metadata.positions,
        layer.alibi,
        layer.scale,
    )
    shape |= {
        "TABLE": metadata.block_table.shape[1],
        "WINDOW": layer.window,
        "KEYS": PAGE if qkv.dtype.itemsize * size <= 256 else PAGE // 2,
        **launch.pdl_options(),
    }
    if metadata.num_decodes:
        rows = max(16, triton.next_power_of_2(group))
        splits = min(
            _MOST_SPLITS, max(1, 2 * launch.num_sms() // (metadata.num_decodes * kv_heads))
        )
        scratch = _split_scratch(qkv.device, rows, shape["WIDE"])
        _attend[metadata.num_decodes, kv_heads, splits](
            *common, None, *scratch, ROWS=rows, num_stages=3, **shape
        )
    if len(metadata.spans) > metadata.num_decodes:
        rows = max(128 if qkv.dtype.itemsize * size <= 256 else 32, triton.next_power_of_2(group))
        if metadata.tiles is None:
            metadata.tiles = _tiles(metadata, rows // group)
        _attend[len(metadata.tiles), kv_heads, 1](
            *common,
            metadata.tiles,
            None,
            None,
            ROWS=rows,
            num_warps=8 if rows > 64 else 4,
            num_stages=3,
            **shape,
        )
    return out


def _tiles(metadata: AttentionMetadata, tokens: int) -> Tensor:
    """Later tiles of a span have more to read, so they start first."""
    tiles = [
        (span.row + start, min(tokens, span.length - start))
        for span in metadata.spans[metadata.num_decodes :]
        for start in range(0, span.length, tokens)
    ]
    return upload(torch.tensor(tiles[::-1], dtype=torch.int32), metadata.block_table.device)


@cache
def _split_scratch(device: torch.device, rows: int, wide: int) -> tuple[Tensor, Tensor]:
    """Room for the splits' partial results, and counters that every launch leaves at zero."""
    programs = 2 * launch.num_sms()
    partial = torch.empty(programs, rows * (wide + 2), dtype=torch.float32, device=device)
    return partial, torch.zeros(programs, dtype=torch.int32, device=device)


@jit(do_not_specialize=["pages"], do_not_specialize_on_alignment=["SlotMapping"])
def _rotate_and_store(
    QKV: Value, Queries: Value, Cache: Value, Scales: Value, pages: Value, SlotMapping: Value,
    CosSin: Value, QueryScales: Value, QNorm: Value, KNorm: Value, eps: Value,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDE: tl.constexpr,
    PAIRS: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    feature = tl.arange(0, WIDE)[None, :]
    mask = (head < HEADS + 2 * KV_HEADS) & (feature < SIZE)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    other = tl.where(feature < PAIRS, feature + PAIRS, feature - PAIRS)
    source = QKV + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
    pdl_wait(USE_PDL)
    x = tl.load(source + feature, mask, other=0.0).to(tl.float32)
    partner = tl.load(source + other, mask, other=0.0).to(tl.float32)
    if QNorm is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + eps)
        weights = tl.where(is_q, QNorm, KNorm)
        x = tl.where(is_v, x, x * inverse * tl.load(weights + feature, mask, other=0.0))
        partner *= inverse * tl.load(weights + other, mask, other=0.0)
    if PAIRS > 0:
        turns = feature < 2 * PAIRS
        angle = CosSin + token * 2 * PAIRS + feature % PAIRS
        cos, sin = tl.load(angle, turns, other=1.0), tl.load(angle + PAIRS, turns, other=0.0)
        x = tl.where(is_v, x, x * cos + partner * tl.where(feature < PAIRS, -sin, sin))
    query = x
    if QueryScales is not None:
        query *= tl.load(QueryScales + token)
    tl.store(Queries + (token * HEADS + head) * SIZE + feature, query, mask & is_q)

    cell = (head - HEADS).to(tl.int64) * pages * _PAGE + tl.load(SlotMapping + token)
    if Scales is not None:
        x, scale = quantize(x, tl.max(tl.abs(x), 1)[:, None], Cache)
        tl.store(Scales + cell, scale, (head >= HEADS) & (head < HEADS + 2 * KV_HEADS))
    tl.store(Cache + cell * SIZE + feature, x.to(Cache.dtype.element_ty), mask & (head >= HEADS))


@jit(do_not_specialize=["pages"], do_not_specialize_on_alignment=["ReqIndices", "Positions"])
def _attend(
    Queries: Value, Out: Value, Cache: Value, Scales: Value, pages: Value, BlockTable: Value,
    ReqIndices: Value, Positions: Value, Alibi: Value, scale: Value, Tiles: Value, Partial: Value,
    Counters: Value, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDE: tl.constexpr, TABLE: tl.constexpr, WINDOW: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A tile is some tokens of one sequence, each with all the query heads of one KV head.

    With no `Tiles`, a tile is one token, and several programs may share its context.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if Tiles is None:
        row, count = tile, 1
    else:
        row, count = tl.load(Tiles + 2 * tile), tl.load(Tiles + 2 * tile + 1)
    position, table = (
        tl.load(Positions + row),
        BlockTable + tl.load(ReqIndices + row).to(tl.int64) * TABLE,
    )
    length = position + count
    start = tl.maximum(position + 1 - WINDOW, 0) // _PAGE * _PAGE if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(length - start, _PAGE), tl.num_programs(2)) * _PAGE
    splits = tl.cdiv(length - start, share)
    pdl_wait(USE_PDL)  # the previous kernel writes only the queries and the cache
    if split >= splits:
        return

    rows, feature = tl.arange(0, ROWS), tl.arange(0, WIDE)[None, :]
    token, head = (rows // GROUP)[:, None], (kv_head * GROUP + rows % GROUP)[:, None]
    place = ((row + token).to(tl.int64) * HEADS + head) * SIZE + feature
    mask = (token < count) & (feature < SIZE)
    queries = tl.load(Queries + place, mask, other=0.0)
    # An 8-bit cache converts to float16 several times faster than to bfloat16. GAIN keeps the
    # scaled softmax weights within float16's normal range.
    GAIN: tl.constexpr = 1.0 if Scales is None else 128.0
    if Scales is not None and queries.dtype == tl.bfloat16:
        queries = queries.to(tl.float16)
    key_cells = kv_head.to(tl.int64) * pages * _PAGE
    value_cells = (KV_HEADS + kv_head).to(tl.int64) * pages * _PAGE
    m_i, l_i = tl.full([ROWS], -1.0e30, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, WIDE], tl.float32)
    start += split * share
    for first in range(start, tl.minimum(start + share, length), KEYS):
        keys_at = first + tl.arange(0, KEYS)
        page = first // _PAGE
        cells = (tl.load(table + page).to(tl.int64) - page) * _PAGE + keys_at
        written = (keys_at < length)[:, None] & (feature < SIZE)
        keys = tl.load(Cache + (key_cells + cells)[:, None] * SIZE + feature, written, other=0.0)
        values = tl.load(
            Cache + (value_cells + cells)[:, None] * SIZE + feature, written, other=0.0
        )
        scores = tl.dot(queries, tl.trans(keys.to(queries.dtype)), input_precision="ieee") * (
            scale * _LOG2_E
        )
        if Scales is not None:
            scores *= tl.load(Scales + key_cells + cells, keys_at < length, other=0.0)[None, :]
        if Alibi is not None:
            scores += tl.load(Alibi + head * (TABLE * _PAGE) + keys_at[None, :]) * _LOG2_E
        distance = position + token - keys_at[None, :]
        visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
        scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        weights, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + tl.sum(weights, 1)
        if Scales is not None:
            weights *= (
                GAIN * tl.load(Scales + value_cells + cells, keys_at < length, other=0.0)[None, :]
            )
        acc = tl.dot(
            weights.to(queries.dtype),
            values.to(queries.dtype),
            acc * alpha[:, None],
            input_precision="ieee",
        )

    if Tiles is None:  # noqa: SIM102  (settled when the kernel is compiled)
        if splits > 1:
            # Each split leaves its part, and the one that finishes last adds them up in order.
            owner = tile * KV_HEADS + kv_head
            parts = Partial + owner * tl.num_programs(2) * ROWS * (WIDE + 2)
            own, used = parts + split * ROWS * (WIDE + 2), rows < GROUP
            tl.store(own + rows[:, None] * WIDE + feature, acc, mask)
            tl.store(own + ROWS * WIDE + rows, m_i, used)
            tl.store(own + ROWS * WIDE + ROWS + rows, l_i, used)
            if not launch.arrives_last(Counters + owner, splits):
                return
            m_i, l_i = tl.full([ROWS], -1.0e30, tl.float32), tl.zeros([ROWS], tl.float32)
            acc = tl.zeros([ROWS, WIDE], tl.float32)
            for other in tl.range(splits, loop_unroll_factor=4):
                part = parts + other * ROWS * (WIDE + 2)
                m_part = tl.load(part + ROWS * WIDE + rows, used, other=0.0, cache_modifier=".cg")
                l_part = tl.load(
                    part + ROWS * WIDE + ROWS + rows, used, other=1.0, cache_modifier=".cg"
                )
                acc_part = tl.load(
                    part + rows[:, None] * WIDE + feature, mask, other=0.0, cache_modifier=".cg"
                )
                m_new = tl.maximum(m_i, m_part)
                alpha, weight = tl.exp2(m_i - m_new), tl.exp2(m_part - m_new)
                m_i, l_i = m_new, l_i * alpha + l_part * weight
                acc = acc * alpha[:, None] + acc_part * weight[:, None]
    tl.store(Out + place, acc / tl.maximum(l_i * GAIN, 1e-30)[:, None], mask)
