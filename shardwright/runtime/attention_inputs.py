"""The attention kernels' inputs, from the model's description: rope, ALiBi and each layer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.kernels.attention import Attention, Rotary
from shardwright.models.mixer_ops import Alibi, PagedAttention
from shardwright.models.rope import Rope


def rotary(rope: Rope, frequencies: Tensor, positions: Tensor) -> Rotary:
    """`frequencies` are [rotary_dim / 2], or a row of them for each token."""
    angles = frequencies * positions[:, None]
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
    if rope.attention_factor != 1:
        cos_sin *= rope.attention_factor
    if scaling := rope.query_scaling:
        periods = positions // scaling.period
        return Rotary(cos_sin, query_scales=1 + scaling.beta * periods.log1p())
    if not rope.logn:
        return Rotary(cos_sin)
    logn = (positions + 1).log() / math.log(rope.original_max_position_embeddings)
    return Rotary(cos_sin, query_scales=logn.clamp(min=1))


def kernel_layer(
    op: PagedAttention[Tensor], ropes: Sequence[Rope], alibi: Tensor | None
) -> Attention:
    """What the attention kernels take, in steps that have a Rotary for each of `ropes`."""
    return Attention(
        heads=op.heads,
        scale=op.scale,
        window=op.cache.window,
        softcap=op.softcap,
        rope=ropes.index(op.rope) if op.rope else None,
        alibi=alibi,
        q_norm=op.q_norm,
        k_norm=op.k_norm,
        v_norm_eps=op.v_norm_eps,
        v_from_k=op.v_from_k,
        sinks=op.sinks,
        output_gate=op.output_gate,
    )


def alibi_biases(alibi: Alibi, length: int) -> Tensor:
    """[this rank's heads, length]. A softmax ignores a shift, so the key's position is enough."""
    whole = 2 ** int(math.log2(alibi.total_heads))
    exponents = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (alibi.total_heads - whole), 2)]
    slopes = torch.tensor([2 ** (-4 * exponents[head] / whole) for head in alibi.heads])[:, None]
    product = slopes.to(getattr(torch, alibi.product_dtype)) * torch.arange(length)
    return product.float() * alibi.scale
