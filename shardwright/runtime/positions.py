"""What a token's position does to attention: rotations, and ALiBi's biases."""

import math

import torch
from torch import Tensor

from shardwright.models.ops import Alibi
from shardwright.models.rope import Rope


def cos_sin(rope: Rope, frequencies: Tensor, positions: Tensor) -> Tensor:
    """[tokens, 2, pairs]: cosines and sines, from each token's own frequencies."""
    angles = frequencies * positions[:, None]
    turned = torch.stack([angles.cos(), angles.sin()], dim=1)
    return turned if rope.attention_factor == 1 else turned * rope.attention_factor


def query_scales(rope: Rope, positions: Tensor) -> Tensor | None:
    if not rope.logn:
        return None
    return ((positions + 1).log() / math.log(rope.original_max_position_embeddings)).clamp(min=1)


def alibi_biases(alibi: Alibi, length: int) -> Tensor:
    """[this rank's heads, length]. A softmax ignores a shift, so the key's position is enough."""
    whole = 2 ** int(math.log2(alibi.total_heads))
    exponents = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (alibi.total_heads - whole), 2)]
    slopes = torch.tensor([2 ** (-4 * exponents[head] / whole) for head in alibi.heads])[:, None]
    product = slopes.to(getattr(torch, alibi.product_dtype)) * torch.arange(length)
    return product.float() * alibi.scale
