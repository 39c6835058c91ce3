"""transformers' eager attention and masks, a block of queries at a time.

Its memory then grows with the sequence, where whole score and mask matrices grow with its square.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from shardwright.runtime.probe_plan import QUERIES_AT_ONCE

IMPLEMENTATION = "blocked_eager"

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""transformers' rule for (batch, head, query, key): whether the query sees the key."""


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskFunction | Tensor,
    before_scores: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    as_cached: Callable[[Tensor], Tensor] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """q, k and v are [batch, heads, tokens, head size]. A layer passes on the two functions."""
    if before_scores:
        query, key = before_scores(query, key)
    if as_cached:
        key, value = as_cached(key), as_cached(value)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    positions = torch.arange(query.shape[2], device=query.device)
    output = query.new_empty(len(query), len(positions), query.shape[1], value.shape[-1])
    # The largest block comes first, so that the others fit in the memory that it has freed.
    for start in reversed(range(0, len(positions), QUERIES_AT_ONCE)):
        rows = slice(start, start + QUERIES_AT_ONCE)
        seen = slice(0, rows.stop)
        if isinstance(attention_mask, Tensor):
            mask = attention_mask[:, :, rows, seen]
        else:
            first = positions[0]
            visible = attention_mask(first, first, positions[rows, None], positions[None, seen])
            mask = torch.where(visible, 0.0, -torch.inf)[None, None]
        block = query[:, :, rows], key[:, :, seen], value[:, :, seen]
        output[:, rows] = eager(module, *block, mask, **options)[0]
    return output, None


def _keep_rule(mask_function: MaskFunction, **sizes: Any) -> MaskFunction:
    """In place of the mask, its rule reaches `_attend`."""
    return mask_function


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _keep_rule)
