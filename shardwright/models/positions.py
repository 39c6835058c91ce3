"""What a token's position does to attention: rotations, and ALiBi's biases."""

import math

import torch
from torch import Tensor

from shardwright.models.layout import RankLayout
from shardwright.models.rope import Rope


def rotation(rope: Rope, frequencies: Tensor, positions: Tensor) -> Tensor:
    """[tokens, 2, pairs]: cosines and sines, from each token's own frequencies."""
    angles = frequencies * positions[:, None]
    turned = torch.stack([angles.cos(), angles.sin()], dim=1)
    return turned if rope.attention_factor == 1 else turned * rope.attention_factor


def query_scales(rope: Rope, positions: Tensor) -> Tensor | None:
    if not rope.logn:
        return None
    return ((positions + 1).log() / math.log(rope.original_max_position_embeddings)).clamp(min=1)


def alibi_biases(layout: RankLayout, length: int) -> Tensor | None:
    """[this rank's heads, length]. A softmax ignores a shift, so the key's position is enough."""
    spec = layout.spec
    if spec.alibi is None:
        return None
    whole = 2 ** int(math.log2(spec.heads))
    exponents = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (spec.heads - whole), 2)]
    slopes = torch.tensor([2 ** (-4 * exponents[head] / whole) for head in layout.heads])[:, None]
    if spec.alibi == "falcon":  # it was trained with the product in bfloat16, and scaled with q.k
        return (slopes.bfloat16() * torch.arange(length)).float() / math.sqrt(spec.head_dim)
    return slopes * torch.arange(length)
