"""What transformers' Llama needs to stand for a family with no class, in validation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.models.spec import ModelSpec


def description(spec: ModelSpec) -> str:
    added = " with ALiBi in place of rope" if spec.layers[0].attention.alibi else ""
    added += " with log-n scaling" if spec.rope and spec.rope.logn else ""
    return f"{added}, as the equivalent of {spec.family}"


def adapt(model: Any, spec: ModelSpec, length: int, device: torch.device) -> dict[str, Tensor]:
    """Add what Llama lacks. Returns further arguments for its forward pass."""
    positions = torch.arange(length, device=device)
    if spec.rope and spec.rope.logn:
        growth = (
            (positions + 1).log() / math.log(spec.rope.original_max_position_embeddings)
        ).clamp(min=1)

        def grow(module: nn.Module, inputs: Any, queries: Tensor) -> Tensor:
            return queries * growth[:, None]

        for layer in model.model.layers:
            layer.self_attn.q_proj.register_forward_hook(grow)
    attention = spec.layers[0].attention
    if not attention.alibi:
        return {}
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    biases = build_alibi_tensor(
        torch.ones(1, length, device=device), attention.heads, torch.float32
    )
    mask = biases.where(positions[:, None] >= positions, -torch.inf)[None]
    # At position zero rope turns nothing.
    return {"attention_mask": mask, "position_ids": torch.zeros_like(positions)[None]}
