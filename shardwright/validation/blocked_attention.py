"""transformers' eager attention and masks, a block of queries at a time.

Its memory then grows with the sequence, where whole score and mask matrices grow with its square.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "blocked_eager"

_QUERIES_AT_ONCE = 128

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' rule for (batch, head, query, key): whether the query sees the key."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskFunction | Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """q, k and v are [batch, heads, tokens, head size]."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    positions = torch.arange(query.shape[2], device=query.device)
    blocks = []
    for start in range(0, len(positions), _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        seen = slice(0, rows.stop)
        if isinstance(attention_mask, Tensor):
            mask = attention_mask[:, :, rows, seen]
        else:
            first = positions[0]
            visible = attention_mask(first, first, positions[rows, None], positions[None, seen])
            mask = torch.where(visible, 0.0, -torch.inf)[None, None]
        block = query[:, :, rows], key[:, :, seen], value[:, :, seen]
        blocks.append(eager(module, *block, mask, **options)[0])
    return torch.cat(blocks, dim=1), None


def _keep_rule(mask_function: MaskFunction, **sizes: Any) -> MaskFunction:
    """In place of the mask, its rule reaches `_attend`."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _keep_rule)
