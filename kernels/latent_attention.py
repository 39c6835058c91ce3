"""Latent attention in plain PyTorch: the definition, and a CPU's path.

No head's keys or values are ever made. The keys' up-projection is absorbed into the queries, all
heads attend to the cached latents as in multi-query attention, and the values' follows after it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.kernels import attention
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache, Span
from shardwright.kernels.linear import normalize, round_rows
from shardwright.kernels.operands import PAGE, Norm


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """One layer on one rank.

    Its cache is [1, 1, blocks, PAGE, kv_rank + rope_dim]: a token's latent, then its rope key.
    Those differ in size, so an 8-bit cache has a scale for each, as [2, 1, blocks, PAGE].
    """

    scale: float
    rope: int
    """Which of the metadata's rotaries is this layer's."""
    interleaved_rope: bool
    kv_norm: Norm[Tensor]
    up: Tensor
    """[heads, nope_dim + value_dim, kv_rank]: from a latent to a head's key, and to its value."""
    nope_dim: int

    @property
    def key_up(self) -> Tensor:
        return self.up[:, : self.nope_dim]

    @property
    def value_up(self) -> Tensor:
        return self.up[:, self.nope_dim :]

    @property
    def multi_query(self) -> Attention:
        """What is left once the up-projections and rope are taken out."""
        return Attention(heads=len(self.up), scale=self.scale)


def attend(
    q: Tensor, kv: Tensor, metadata: AttentionMetadata, layer: LatentAttention, cache: LayerCache
) -> Tensor:
    """`q` is [tokens, heads * (nope_dim + rope_dim)], and `kv` is [tokens, kv_rank + rope_dim]."""
    heads, nope_dim, kv_rank = layer.key_up.shape
    q = q.view(len(q), heads, -1)
    rotated = _rotate(torch.cat([q[..., nope_dim:], kv[:, None, kv_rank:]], dim=1), metadata, layer)
    _store(normalize(kv[:, :kv_rank], layer.kv_norm), rotated[:, -1], metadata, cache)
    queries = torch.cat([per_head(q[..., :nope_dim], layer.key_up).float(), rotated[:, :-1]], dim=2)
    outputs = []
    for span in metadata.spans:
        positions = range(span.position + span.length)
        cached = read_cache(metadata, cache, span, positions, kv_rank, torch.float32)
        # SDPA wants values as wide as the keys, so the rope keys go along and are dropped.
        both = cached.expand(2, 1, -1, -1)
        rows = queries[span.row : span.row + span.length]
        outputs.append(attention.attend_span(rows, both, 0, layer.multi_query))
    latents = torch.cat(outputs)[..., :kv_rank].to(q.dtype)
    return per_head(latents, layer.value_up.mT).flatten(1)


def per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] times [heads, inputs, outputs], as contiguous rows of tokens."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


def _rotate(x: Tensor, metadata: AttentionMetadata, layer: LatentAttention) -> Tensor:
    """The result has its pairs by halves either way. Scores only need q and k to agree."""
    x = x.float()
    if layer.interleaved_rope:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1)
    cos, signed_sin = attention.rotate_half_factors(metadata, layer.rope)
    return x * cos + x.roll(x.shape[-1] // 2, -1) * signed_sin


def _store(latents: Tensor, keys: Tensor, metadata: AttentionMetadata, cache: LayerCache) -> None:
    blocks, offsets = attention.blocks_and_offsets(metadata, cache.group)
    parts = [latents, keys]
    if cache.scales is not None:
        for index, part in enumerate(parts):
            parts[index], scales = round_rows(part, cache.kv.dtype)
            cache.scales[index, 0, blocks, offsets] = scales[:, 0]
    cache.kv[0, 0, blocks, offsets] = torch.cat([part.to(cache.kv.dtype) for part in parts], dim=1)


def read_cache(
    metadata: AttentionMetadata,
    cache: LayerCache,
    span: Span,
    positions: range,
    kv_rank: int,
    dtype: torch.dtype,
) -> Tensor:
    """[positions, kv_rank + rope_dim] of a span's sequence. They start at a block's edge."""
    table, count = metadata.block_table[cache.group][span.req_index], len(positions)
    blocks = table[positions.start // PAGE : positions[-1] // PAGE + 1]
    rows = cache.kv[0, 0].index_select(0, blocks).flatten(0, 1)[:count].to(dtype)
    if cache.scales is not None:
        scales = cache.scales[:, 0].index_select(1, blocks).flatten(1)[:, :count, None]
        rows[:, :kv_rank] *= scales[0]
        rows[:, kv_rank:] *= scales[1]
    return rows
