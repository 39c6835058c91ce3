"""Paged attention on a GPU: FlashAttention-2 (Dao, 2023), and Flash-Decoding's split-K."""

from functools import cache as memoize
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardwright.kernels import launch, registry
from shardwright.kernels.attention import (
    Attention,
    AttentionMetadata,
    LayerCache,
    once_per_step,
    split_gate,
)
from shardwright.kernels.attention_rope_triton import cache_arguments, rotate_and_store
from shardwright.kernels.launch import Value, jit, pdl_wait
from shardwright.kernels.operands import PAGE
from shardwright.kernels.transfer import upload

_PAGE = tl.constexpr(PAGE)
LOG2_E = tl.constexpr(1.4426950408889634)
_GAIN = tl.constexpr(128.0)  # keeps p times an 8-bit cache's scales within float16's normal range
_MAX_SPLITS = 64
_MAX_LATENT_GROUP = 16  # heads in one program, whose accumulators are each as wide as a latent


class Tiling(NamedTuple):
    block_m: int
    """Query rows: tokens times the query heads of one KV head."""
    block_n: int
    """Keys. It divides PAGE."""
    num_warps: int = 4
    num_stages: int = 3

    @property
    def options(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
        }


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache) -> Tensor:
    gate, qkv = split_gate(qkv, layer, cache)
    queries = rotate_and_store(qkv, metadata, layer, cache)
    return attend_cached(queries, metadata, layer, cache, gate)


def attend_cached(
    queries: Tensor,
    metadata: AttentionMetadata,
    layer: Attention,
    cache: LayerCache,
    gate: Tensor | None = None,
    rope_queries: Tensor | None = None,
) -> Tensor:
    """The step's keys are in the cache. With `rope_queries` it is a latent cache."""
    out = torch.empty_like(queries)
    block_table = metadata.block_table[cache.group]
    shared: dict[str, Any] = cache_arguments(layer, cache) | {
        "Queries": queries,
        "Out": out,
        "BlockTable": block_table,
        "table_width": block_table.shape[1],
        "ReqIndices": metadata.req_indices,
        "Positions": metadata.positions,
        "Alibi": layer.alibi,
        "RopeQueries": rope_queries,
        "ROPE_DIM": 0,
        "BLOCK_R": 0,
        "Sinks": layer.sinks,
        "Gate": gate,
        "GATE_STRIDE": 0 if gate is None else gate.stride(0),
        "scale": layer.scale,
        "WINDOW": layer.window,
        "SOFTCAP": layer.softcap,
    }
    if rope_queries is not None:
        shared |= _latent_arguments(*queries.shape[1:], rope_queries.shape[2])
    kv_heads, block_d = shared["KV_HEADS"], shared["BLOCK_D"]
    group, num_decodes = layer.heads // kv_heads, metadata.num_decodes
    decode, prefill = _tilings(block_d, queries.dtype.itemsize, group)
    if num_decodes:
        splits = min(_MAX_SPLITS, max(1, 2 * launch.num_sms() // (num_decodes * kv_heads)))
        partial, counters = _split_scratch(queries.device, decode.block_m, block_d)
        _attend[num_decodes, kv_heads, splits](
            Tiles=None, Partial=partial, Counters=counters, **decode.options, **shared
        )
    if len(metadata.spans) > num_decodes:
        tiles = _prefill_tiles(metadata, prefill.block_m // group)
        _attend[len(tiles), kv_heads, 1](
            Tiles=tiles, Partial=None, Counters=None, **prefill.options, **shared
        )
    return out


@memoize
def _latent_arguments(heads: int, kv_rank: int, rope_dim: int) -> dict[str, int]:
    """Groups of heads take the place of KV heads, and all read the same latents."""
    group = max(size for size in range(1, _MAX_LATENT_GROUP + 1) if heads % size == 0)
    return {
        "KV_HEADS": heads // group,
        "HEAD_DIM": kv_rank,
        "BLOCK_D": max(16, triton.next_power_of_2(kv_rank)),
        "ROPE_DIM": rope_dim,
        "BLOCK_R": max(16, triton.next_power_of_2(rope_dim)),
    }


@memoize
def _tilings(block_d: int, itemsize: int, group: int) -> tuple[Tiling, Tiling]:
    """For decodes and for prefills. Wider heads get smaller tiles, to fit in shared memory."""
    head_bytes = block_d * itemsize
    shared_kib = registry.shared_memory_bytes(launch.capability()) >> 10
    if head_bytes == 1024 and itemsize == 2 and shared_kib >= 200:
        decode, prefill = Tiling(16, 32), Tiling(64, 32, num_warps=8, num_stages=2)
    elif head_bytes > 512:
        decode = prefill = Tiling(16, 16, num_stages=2)
    elif head_bytes > 256:
        decode = Tiling(16, 32)
        if itemsize == 4 or shared_kib <= 64:
            prefill = Tiling(32, 32)
        elif shared_kib < 200:
            prefill = Tiling(64, 32, num_stages=2)
        else:
            prefill = Tiling(128, 64, num_warps=8, num_stages=2)
    else:
        decode = Tiling(16, 64)
        if shared_kib <= 64:
            prefill = Tiling(64, 32)
        elif itemsize == 4 or shared_kib < 200:
            prefill = Tiling(128, 64, num_warps=8)
        else:  # the block table's load takes pipeline stages too, so K and V need more to run ahead
            prefill = Tiling(128, 64, num_warps=8, num_stages=5)
    rows = triton.next_power_of_2(group)
    return (
        decode._replace(block_m=max(decode.block_m, rows)),
        prefill._replace(block_m=max(prefill.block_m, rows)),
    )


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
    do_not_specialize=["num_blocks", "head_stride", "table_width"],
    do_not_specialize_on_alignment=["BlockTable", "ReqIndices", "Positions"],
)
def _attend(
    Queries: Value, Out: Value, Cache: Value, Scales: Value, BlockTable: Value, ReqIndices: Value,
    Positions: Value, Alibi: Value, Sinks: Value, Gate: Value, Tiles: Value, Partial: Value,
    Counters: Value, scale: Value, num_blocks: Value, head_stride: Value, table_width: Value,
    RopeQueries: Value, ROPE_DIM: tl.constexpr, BLOCK_R: tl.constexpr, GATE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, USE_PDL: tl.constexpr,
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
    query_at = (row + token).to(tl.int64) * HEADS + head
    offsets, mask = query_at * HEAD_DIM + feature, (token < count) & (feature < HEAD_DIM)
    q = tl.load(Queries + offsets, mask, other=0.0)
    if Scales is not None and q.dtype == tl.bfloat16:
        q = q.to(tl.float16)  # an 8-bit cache converts to it several times faster
    if RopeQueries is None:
        k_head, v_head = kv_head.to(tl.int64), (KV_HEADS + kv_head).to(tl.int64)
        K, V = Cache + k_head * head_stride * _PAGE, Cache + v_head * head_stride * _PAGE
        scales_at = k_head * num_blocks * _PAGE, v_head * num_blocks * _PAGE
        q_rope = q  # unused
    else:  # the latents are both keys and values, so V and its scales are the rope keys'
        K, V, scales_at = Cache, Cache + HEAD_DIM, (0, num_blocks * _PAGE)
        rope_feature = tl.arange(0, BLOCK_R)[None, :]
        in_rope = (token < count) & (rope_feature < ROPE_DIM)
        q_rope = tl.load(RopeQueries + query_at * ROPE_DIM + rope_feature, in_rope, other=0.0)
        q_rope = q_rope.to(q.dtype)
    kv = (K, V, block_table)
    query = (q, q_rope, position + token, head * table_width * _PAGE, scale * LOG2_E)
    m_i, l_i = tl.full([BLOCK_M], -1.0e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    start += split * split_size
    if Tiles is not None and WINDOW == 0:  # the keys before the diagonal need no mask
        diagonal = position // BLOCK_N * BLOCK_N
        m_i, l_i, acc = _online_softmax(
            m_i, l_i, acc, query, kv, scales_at, Scales, Alibi, start, diagonal, length,
            BLOCK_STRIDE, HEAD_DIM, ROPE_DIM, WINDOW, SOFTCAP, BLOCK_N, BLOCK_D, MASKED=False,
        )  # fmt: skip
        stop = length
        start = diagonal
    else:
        stop = tl.minimum(start + split_size, length)
    m_i, l_i, acc = _online_softmax(
        m_i, l_i, acc, query, kv, scales_at, Scales, Alibi, start, stop, length,
        BLOCK_STRIDE, HEAD_DIM, ROPE_DIM, WINDOW, SOFTCAP, BLOCK_N, BLOCK_D, MASKED=True,
    )  # fmt: skip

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
    if Sinks is not None:  # after the splits are merged, so that a sink counts once
        sinks = tl.load(Sinks + kv_head * GROUP + rows % GROUP).to(tl.float32)
        l_i += tl.exp2(sinks * LOG2_E - m_i)
    if Scales is not None:
        l_i *= _GAIN
    if Gate is not None:
        gate_at = (row + token).to(tl.int64) * GATE_STRIDE + head * HEAD_DIM + feature
        acc *= tl.sigmoid(tl.load(Gate + gate_at, mask, other=0.0).to(tl.float32))
    tl.store(Out + offsets, acc / tl.maximum(l_i, 1e-30)[:, None], mask)


@jit
def _online_softmax(
    m_i: Value, l_i: Value, acc: Value, query: Value, kv: Value, scales_at: Value, Scales: Value,
    Alibi: Value, start: Value, stop: Value, length: Value, BLOCK_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr, ROPE_DIM: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr,
) -> Value:  # fmt: skip
    """Fold keys `start` to `stop` into each row's running maximum, sum and output, in base 2."""
    PITCH: tl.constexpr = HEAD_DIM + ROPE_DIM
    q, q_rope, positions, alibi_at, qk_scale = query
    K, V, block_table = kv
    feature = tl.arange(0, BLOCK_D)[None, :]
    for first in range(start, stop, BLOCK_N):
        keys = first + tl.arange(0, BLOCK_N)
        block = tl.load(block_table + first // _PAGE).to(tl.int64)
        in_block = tl.arange(0, BLOCK_N) if BLOCK_N == _PAGE else keys - first // _PAGE * _PAGE
        offsets = block * (BLOCK_STRIDE * _PAGE) + (in_block[:, None] * PITCH + feature)
        written = keys < length if MASKED else tl.full([BLOCK_N], True, tl.int1)
        k = tl.load(K + offsets, written[:, None] & (feature < HEAD_DIM), other=0.0)
        if ROPE_DIM == 0:
            v = tl.load(V + offsets, written[:, None] & (feature < HEAD_DIM), other=0.0)
        else:
            v = k
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if Scales is not None:
            slots = block * _PAGE + in_block
            scores *= tl.load(Scales + scales_at[0] + slots, written, other=0.0)[None, :]
        if ROPE_DIM > 0:
            rope_feature = tl.arange(0, q_rope.shape[1])[None, :]
            rope_at = (
                V + block * (BLOCK_STRIDE * _PAGE) + (in_block[:, None] * PITCH + rope_feature)
            )
            k_rope = tl.load(rope_at, written[:, None] & (rope_feature < ROPE_DIM), other=0.0)
            rope_scores = tl.dot(q_rope, tl.trans(k_rope.to(q.dtype)), input_precision="ieee")
            if Scales is not None:
                rope_scores *= tl.load(Scales + scales_at[1] + slots, written, other=0.0)[None, :]
            scores += rope_scores
        # The true scores are `scores * factor`. Left apart, the product fuses into exp2's argument.
        factor = qk_scale
        if SOFTCAP is not None:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            scores = 1 - 2 / (tl.exp2(tl.minimum(scores * (factor * 2 / SOFTCAP), 64.0)) + 1)
            factor = SOFTCAP * LOG2_E
        if Alibi is not None:
            scores += tl.load(Alibi + alibi_at + keys[None, :]) * (LOG2_E / factor)
        if MASKED:
            distance = positions - keys[None, :]
            visible = (distance >= 0) & (distance < WINDOW) if WINDOW > 0 else distance >= 0
            scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1) * factor)
        p, alpha = tl.exp2(scores * factor - m_new[:, None]), tl.exp2(m_i - m_new)
        m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)
        if Scales is not None:
            v_scales_at = scales_at[1] if ROPE_DIM == 0 else scales_at[0]
            p *= _GAIN * tl.load(Scales + v_scales_at + slots, written, other=0.0)[None, :]
        acc = tl.dot(p.to(q.dtype), v.to(q.dtype), acc * alpha[:, None], input_precision="ieee")
    return m_i, l_i, acc
