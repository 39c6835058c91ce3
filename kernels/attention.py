"""Paged attention in plain PyTorch: the definition, and what a CPU runs for most steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.linear import normalize, round_rows
from shardwright.kernels.operands import PAGE, Norm

P = ParamSpec("P")
R = TypeVar("R")

# Queries go in tiles, so that a mask or a matrix of scores stays near this many values.
_TILE_SCORES = 1 << 22
_MIN_TILE, _MAX_TILE = 8, 256


class Span(NamedTuple):
    """Consecutive tokens of one sequence, from `row` of the step and `position` of the sequence."""

    row: int
    length: int
    req_index: int
    position: int


class Rotary(NamedTuple):
    """One rope at the positions of a step's tokens."""

    cos_sin: Tensor
    """float32 [tokens, 2, rotary_dim / 2]"""
    query_scales: Tensor | None = None
    """[tokens]"""


@dataclass(frozen=True)
class AttentionMetadata:
    """The tokens of one step, packed with no padding. Spans of one token (decodes) come first."""

    positions: Tensor
    req_indices: Tensor
    """For each token, its request's row in the block tables."""
    slot_mapping: Sequence[Tensor]
    """For each cache group, [tokens]: where a token's KV goes, as block * PAGE + offset."""
    block_table: Sequence[Tensor]
    """For each cache group, [requests, blocks of a sequence]."""
    num_decodes: int
    spans: list[Span]
    rotaries: Sequence[Rotary] = ()
    """For each of the model's ropes."""
    state_slots: Tensor | None = None
    """By req_index, where its recurrent state is. None if the model has no such state."""
    memo: dict[object, Any] = field(default_factory=dict)
    """See `once_per_step`."""


class LayerCache(NamedTuple):
    """One layer's view of the KV cache. A head's block is contiguous, and other strides vary."""

    kv: Tensor
    """[2, KV heads, blocks, PAGE, head_dim]: keys and values."""
    scales: Tensor | None = None
    """Contiguous [2, KV heads, blocks, PAGE], for an int8 or float8 cache."""
    group: int = 0
    """Which of the metadata's block tables is this layer's."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """One layer's attention on one rank."""

    heads: int
    scale: float
    window: int = 0
    softcap: float | None = None
    rope: int | None = None
    """Which of the metadata's rotaries is this layer's."""
    alibi: Tensor | None = None
    """[heads, blocks of a sequence * PAGE]: what a key's position adds to its score."""
    q_norm: Norm[Tensor] | None = None
    k_norm: Norm[Tensor] | None = None
    v_norm_eps: float | None = None
    """With it, each head of v goes through an RMS norm that has no weight."""
    v_from_k: bool = False
    """The input has no v. The values are k as it is before its norm and rope."""
    sinks: Tensor | None = None
    """[heads]: one more logit in each softmax, which has no value."""
    output_gate: bool = False
    """The input begins with a gate as wide as q, whose sigmoid multiplies the output."""


def once_per_step(
    function: Callable[Concatenate[AttentionMetadata, P], R],
) -> Callable[Concatenate[AttentionMetadata, P], R]:
    """Memoize a function of a step's metadata, for the layers that call it alike."""

    @wraps(function)
    def memoized(metadata: AttentionMetadata, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = (function, *args, *kwargs.items())
        if key not in metadata.memo:
            metadata.memo[key] = function(metadata, *args, **kwargs)
        result: R = metadata.memo[key]
        return result

    return memoized


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache) -> Tensor:
    """Store the tokens' keys and values, then let each token attend to its sequence so far."""
    gate, qkv = split_gate(qkv, layer, cache)
    queries = _rotate_and_store(qkv, metadata, layer, cache)
    outputs = []
    for span in metadata.spans:
        first = first_visible(span.position, layer.window)
        kv = _gather(metadata, cache, span, first)
        outputs.append(attend_span(queries[span.row : span.row + span.length], kv, first, layer))
    output = torch.cat(outputs).flatten(1)
    if gate is not None:
        output *= gate.float().sigmoid()
    return output.to(qkv.dtype)


def split_gate(qkv: Tensor, layer: Attention, cache: LayerCache) -> tuple[Tensor | None, Tensor]:
    """Views of the input: the output gate, and the rest."""
    if not layer.output_gate:
        return None, qkv
    width = layer.heads * cache.kv.shape[-1]
    return qkv[:, :width], qkv[:, width:]


def first_visible(position: int, window: int) -> int:
    """The first position that the query at `position` sees."""
    return max(position + 1 - window, 0) if window else 0


def _gather(metadata: AttentionMetadata, cache: LayerCache, span: Span, first: int) -> Tensor:
    """float32 [2, KV heads, positions, head_dim]: a span's keys and values, from `first` on."""
    blocks = _blocks_read(metadata, cache.group, span, first)
    wanted = 2, first % PAGE, span.position + span.length - first
    kv = cache.kv.index_select(2, blocks).flatten(2, 3).narrow(*wanted).float()
    if cache.scales is not None:
        kv *= cache.scales.index_select(2, blocks).flatten(2, 3).narrow(*wanted)[..., None]
    return kv


@once_per_step
def _blocks_read(metadata: AttentionMetadata, group: int, span: Span, first: int) -> Tensor:
    last = span.position + span.length - 1
    return metadata.block_table[group][span.req_index, first // PAGE : last // PAGE + 1]


@once_per_step
def rotate_half_factors(metadata: AttentionMetadata, rope: int) -> tuple[Tensor, Tensor]:
    """[tokens, 1, rotary_dim] each: rope(x) = x * first + x.roll(rotary_dim / 2) * second."""
    cos, sin = metadata.rotaries[rope].cos_sin[:, None].unbind(2)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@once_per_step
def blocks_and_offsets(metadata: AttentionMetadata, group: int) -> tuple[Tensor, Tensor]:
    slots = metadata.slot_mapping[group].long()
    return slots // PAGE, slots % PAGE


def _rotate_and_store(
    qkv: Tensor, metadata: AttentionMetadata, layer: Attention, cache: LayerCache
) -> Tensor:
    """Returns the queries, as float32 [tokens, heads, head_dim]."""
    _, kv_heads, _, _, head_dim = cache.kv.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    q_end, k_end = layer.heads, layer.heads + kv_heads
    if layer.v_from_k:
        heads = torch.cat([heads, heads[:, q_end:]], dim=1)
    if layer.q_norm and layer.k_norm:
        q, k, v = heads.tensor_split([q_end, k_end], dim=1)
        heads = torch.cat([normalize(q, layer.q_norm), normalize(k, layer.k_norm), v], dim=1)
    heads = heads.to(torch.float32, copy=True)
    if layer.v_norm_eps is not None:
        heads[:, k_end:] = F.rms_norm(heads[:, k_end:], (head_dim,), eps=layer.v_norm_eps)
    queries = heads[:, :q_end]
    if layer.rope is not None:
        cos, signed_sin = rotate_half_factors(metadata, layer.rope)
        rotary_dim = cos.shape[-1]
        rotary = heads[:, :k_end, :rotary_dim]
        rolled = rotary.roll(rotary_dim // 2, -1)
        rotary.mul_(cos).addcmul_(rolled, signed_sin)
        if (query_scales := metadata.rotaries[layer.rope].query_scales) is not None:
            queries *= query_scales[:, None, None]
    new = heads[:, q_end:].view(len(qkv), 2, kv_heads, head_dim).permute(1, 2, 0, 3)
    blocks, offsets = blocks_and_offsets(metadata, cache.group)
    if cache.scales is not None:
        new, scales = round_rows(new, cache.kv.dtype)
        cache.scales[:, :, blocks, offsets] = scales[..., 0]
    cache.kv[:, :, blocks, offsets] = new.to(cache.kv.dtype)
    return queries


def attend_span(queries: Tensor, kv: Tensor, first: int, layer: Attention) -> Tensor:
    """`kv` starts at position `first` and ends with the queries' own."""
    count, length = queries.shape[0], kv.shape[2]
    needs_scores = layer.softcap is not None or layer.sinks is not None
    per_head = needs_scores or layer.alibi is not None
    if count == 1 and not per_head:
        return _sdpa(queries, kv, layer.scale)
    if count == length <= (layer.window or length) and not per_head:
        return _sdpa(queries, kv, layer.scale, is_causal=True)
    keys_seen = min(length, layer.window + _MAX_TILE) if layer.window else length
    tile = _TILE_SCORES // (keys_seen * (layer.heads if per_head else 1))
    tile = min(max(tile, _MIN_TILE), _MAX_TILE)
    # Small results, kept between masks that grow, would fragment the heap.
    output = torch.empty_like(queries)
    for row in range(0, count, tile):
        rows = queries[row : row + tile]
        stop = length - count + row + len(rows)
        start = first_visible(stop - len(rows), layer.window)
        bias = _bias(len(rows), range(first + start, first + stop), layer, queries.device)
        if needs_scores:
            output[row : row + tile] = _eager(rows, kv[:, :, start:stop], layer, bias)
        else:
            output[row : row + tile] = _sdpa(rows, kv[:, :, start:stop], layer.scale, bias)
    return output


def _bias(count: int, keys: range, layer: Attention, device: torch.device) -> Tensor | None:
    """[heads or 1, count, keys]: ALiBi and the mask, for the queries of the last `count` keys."""
    alibi = None if layer.alibi is None else layer.alibi[:, None, keys.start : keys.stop]
    if count == 1:
        return alibi
    # Only the last `count` keys can be in a query's future, and only the first out of its window.
    mask = torch.zeros(1, count, len(keys), device=device)
    hidden = torch.full((count, count), -torch.inf, device=device)
    mask[..., -count:] = hidden.triu(1)
    if layer.window:
        mask[..., :count] += hidden.tril(len(keys) - count - layer.window)
    return mask if alibi is None else mask + alibi


def _sdpa(
    queries: Tensor, kv: Tensor, scale: float, bias: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    keys, values = kv[:, None]
    output = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys,
        values,
        attn_mask=None if bias is None else bias[None],
        is_causal=is_causal,
        scale=scale,
        enable_gqa=True,
    )
    return output[0].transpose(0, 1)


def _eager(queries: Tensor, kv: Tensor, layer: Attention, bias: Tensor | None) -> Tensor:
    """SDPA has no softcap and no sinks, so the scores are written out."""
    count, heads, head_dim = queries.shape
    keys, values = kv
    grouped = queries.transpose(0, 1).reshape(len(keys), -1, head_dim)
    scores = (grouped @ keys.mT).mul_(layer.scale)
    if layer.softcap is not None:
        scores.div_(layer.softcap).tanh_().mul_(layer.softcap)
    by_head = scores.view(heads, count, -1)
    if bias is not None:
        by_head += bias
    output = torch.bmm(scores.softmax(-1), values).view(heads, count, head_dim)
    if layer.sinks is not None:  # the keys' share of the softmax
        output *= (by_head.logsumexp(-1, keepdim=True) - layer.sinks[:, None, None]).sigmoid()
    return output.transpose(0, 1)
