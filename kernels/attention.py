"""Paged attention in plain PyTorch: the definition, and what a CPU runs for most steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels.linear import normalize, round_rows
from shardwright.kernels.operands import PAGE, Norm


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    row: int
    length: int
    req_index: int
    position: int


@dataclass
class AttentionMetadata:
    """The tokens of one step, packed with no padding. Single tokens come first."""

    positions: Tensor
    req_indices: Tensor
    """For each token, the row of `table` that its sequence has."""
    slot_mapping: Tensor
    """For each token, its place in the cache."""
    block_table: Tensor
    """[requests, pages of a sequence]"""
    num_decodes: int
    spans: list[Span]
    cos_sin: Tensor | None = None
    """[tokens, 2, rotating features / 2]: cosines and sines."""
    query_scales: Tensor | None = None
    tiles: Tensor | None = None
    """[tiles, 2]: the longer spans, cut to the GPU kernel's size, as first row and count."""

    @cached_property
    def histories(self) -> list[Tensor]:
        """For each span, the cells of its sequence up to its last token."""
        ranges = (
            torch.arange(span.position + span.length, device=self.block_table.device)
            for span in self.spans
        )
        return [
            self.block_table[span.req_index, seen // PAGE].long() * PAGE + seen % PAGE
            for span, seen in zip(self.spans, ranges, strict=True)
        ]

    @cached_property
    def lone_history(self) -> range | None:
        """The history of a step's only token, if its cells are consecutive."""
        if len(self.positions) > 1:
            return None
        (span,) = self.spans
        pages = self.block_table[span.req_index, : span.position // PAGE + 1].tolist()
        if pages != list(range(pages[0], pages[0] + len(pages))):
            return None
        return range(pages[0] * PAGE, pages[0] * PAGE + span.position + 1)

    @cached_property
    def rotation_matrix(self) -> Tensor:
        """What the first token's rotating features are multiplied by."""
        own, partner = (factors[0, 0] for factors in self.wide_rotation)
        return own.diag() + partner.diag().roll(len(own) // 2, 0)

    @cached_property
    def wide_rotation(self) -> tuple[Tensor, Tensor]:
        """Factors for a feature and for its partner half a turn away, [tokens, 1, features]."""
        assert self.cos_sin is not None
        cos, sin = self.cos_sin[:, None].unbind(2)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one rank."""

    heads: int
    cache: Tensor
    """[2, KV heads, cells, head size]: keys and values."""
    cache_scales: Tensor | None
    """[2, KV heads, cells], for an int8 or float8 cache."""
    scale: float
    window: int = 0
    alibi: Tensor | None = None
    """[heads, positions]: what a key's position adds to its score."""
    q_norm: Norm[Tensor] | None = None
    k_norm: Norm[Tensor] | None = None


def attend(qkv: Tensor, metadata: AttentionMetadata, layer: Attention) -> Tensor:
    """Store the tokens' keys and values, then let each token attend to its sequence so far."""
    queries = _rotate_and_store(qkv, metadata, layer)
    outputs = [
        _attend_span(queries[span.row : span.row + span.length], history, layer)
        for span, history in zip(metadata.spans, metadata.histories, strict=True)
    ]
    return torch.cat(outputs).flatten(1).to(qkv.dtype)


def _rotate_and_store(qkv: Tensor, metadata: AttentionMetadata, layer: Attention) -> Tensor:
    _, kv_heads, _, size = layer.cache.shape
    heads = qkv.view(len(qkv), -1, size)
    q_end, k_end = layer.heads, layer.heads + kv_heads
    if layer.q_norm and layer.k_norm:
        q, k, v = heads.tensor_split([q_end, k_end], dim=1)
        heads = torch.cat([normalize(q, layer.q_norm), normalize(k, layer.k_norm), v], dim=1)
    heads = heads.to(torch.float32, copy=True)
    if metadata.cos_sin is not None:
        own, partner = metadata.wide_rotation
        rotary = heads[:, :k_end, : own.shape[-1]]
        partners = rotary.roll(own.shape[-1] // 2, -1)
        rotary.mul_(own).addcmul_(partners, partner)
    new = heads[:, q_end:].view(len(qkv), 2, kv_heads, size).permute(1, 2, 0, 3)
    if layer.cache_scales is not None:
        new, scales = round_rows(new, layer.cache.dtype)
        layer.cache_scales[:, :, metadata.slot_mapping] = scales[..., 0]
    layer.cache[:, :, metadata.slot_mapping] = new.to(layer.cache.dtype)
    queries = heads[:, :q_end]
    return (
        queries if metadata.query_scales is None else queries * metadata.query_scales[:, None, None]
    )


def _attend_span(queries: Tensor, history: Tensor, layer: Attention) -> Tensor:
    count, length = len(queries), len(history)
    first = max(length - count + 1 - layer.window, 0) if layer.window else 0
    seen = layer.cache.index_select(2, history[first:]).float()
    if layer.cache_scales is not None:
        seen *= layer.cache_scales.index_select(2, history[first:])[..., None]
    mask = None if layer.alibi is None else layer.alibi[None, :, None, first:length]
    causal = count == length and mask is None and length <= (layer.window or length)
    if count > 1 and not causal:
        positions = torch.arange(length, device=history.device)
        distance = positions[-count:, None] - positions[first:]
        visible = (distance >= 0) & (distance < (layer.window or length))
        mask = visible if mask is None else mask.where(visible, -torch.inf)
    keys, values = seen[:, None]
    mixed = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys,
        values,
        mask,
        is_causal=causal,
        scale=layer.scale,
        enable_gqa=True,
    )
    return mixed[0].transpose(0, 1)
