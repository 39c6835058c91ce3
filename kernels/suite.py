"""The set of kernels that a device runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.kernels import (
    attention_cpu,
    delta_rule,
    experts,
    experts_cpu,
    latent_attention,
    linear,
    linear_cpu,
    sampling,
)
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache
from shardwright.kernels.delta_rule import DeltaRule, LayerState
from shardwright.kernels.latent_attention import LatentAttention
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear, Norm, RoutedExperts
from shardwright.kernels.sampling import SamplerState


@dataclass(frozen=True)
class Kernels:
    bind: Callable[[Linear[Tensor]], Bound]
    bind_experts: Callable[[RoutedExperts[Tensor]], experts.BoundExperts]
    add_norm: Callable[[Tensor, Norm[Tensor] | None, Tensor], Tensor]
    attend: Callable[[Tensor, AttentionMetadata, Attention, LayerCache], Tensor]
    attend_latent: Callable[
        [Tensor, Tensor, AttentionMetadata, LatentAttention, LayerCache], Tensor
    ]
    delta_rule: Callable[[Tensor, Tensor, AttentionMetadata, DeltaRule, LayerState], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplerState], Tensor]


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return triton_kernels()
    return Kernels(
        bind=linear_cpu.bind,
        bind_experts=experts_cpu.bind,
        add_norm=linear.add_norm,
        attend=attention_cpu.attend,
        attend_latent=latent_attention.attend,
        delta_rule=delta_rule.mix,
        sample=sampling.sample,
    )


def triton_kernels() -> Kernels:
    from shardwright.kernels import (
        attention_triton,
        delta_rule_triton,
        experts_gpu,
        latent_attention_triton,
        linear_gpu,
        rowwise_triton,
        sampling_triton,
    )

    return Kernels(
        bind=linear_gpu.bind,
        bind_experts=experts_gpu.bind,
        add_norm=rowwise_triton.add_norm,
        attend=attention_triton.attend,
        attend_latent=latent_attention_triton.attend,
        delta_rule=delta_rule_triton.mix,
        sample=sampling_triton.sample,
    )
