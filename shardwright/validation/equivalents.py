"""A transformers Llama that stands for a family with no class: Meta's files, Baichuan, Qwen 1."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.models.spec import ModelSpec

_ROPE_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}


def description(spec: ModelSpec) -> str:
    added = " with ALiBi in place of rope" if spec.alibi else ""
    added += " with log-n scaling" if spec.rope and spec.rope.logn else ""
    return f"{added}, as the equivalent of {spec.family}"


def llama_config(spec: ModelSpec, length: int) -> dict[str, Any]:
    config = {
        "model_type": "llama",
        "hidden_size": spec.hidden,
        "intermediate_size": spec.mlp_width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "vocab_size": spec.vocab,
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": spec.context,
    }
    if (rope := spec.rope) is None:
        return config
    fields, trained = asdict(rope), rope.original_max_position_embeddings
    parameters = {
        key: fields[key] for key in ("rope_type", "rope_theta", *_ROPE_KEYS.get(rope.rope_type, ()))
    }
    if rope.rope_type in ("llama3", "yarn", "longrope"):
        parameters["original_max_position_embeddings"] = trained
    if rope.rope_type == "qwen_ntk":
        alpha = max(2 ** math.ceil(math.log2(length / trained) + 1) - 1, 1)
        parameters = {
            "rope_type": "default",
            "rope_theta": rope.rope_theta * alpha ** (rope.dim / (rope.dim - 2)),
        }
    return config | {"rope_parameters": parameters}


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
    if not spec.alibi:
        return {}
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    biases = build_alibi_tensor(torch.ones(1, length, device=device), spec.heads, torch.float32)
    mask = biases.where(positions[:, None] >= positions, -torch.inf)[None]
    # At position zero rope turns nothing.
    return {"attention_mask": mask, "position_ids": torch.zeros_like(positions)[None]}
