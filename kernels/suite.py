"""The set of kernels that a device runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.kernels import attention_cpu, linear, linear_cpu, sampling
from shardwright.kernels.attention import Attention, AttentionMetadata, LayerCache
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear, Norm
from shardwright.kernels.sampling import SamplerState


@dataclass(frozen=True)
class Kernels:
    bind: Callable[[Linear[Tensor]], Bound]
    add_norm: Callable[[Tensor, Norm[Tensor] | None, Tensor], Tensor]
    attend: Callable[[Tensor, AttentionMetadata, Attention, LayerCache], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplerState], Tensor]


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return triton_kernels()
    return Kernels(
        bind=linear_cpu.bind,
        add_norm=linear.add_norm,
        attend=attention_cpu.attend,
        sample=sampling.sample,
    )


def triton_kernels() -> Kernels:
    from shardwright.kernels import attention_triton, linear_gpu, rowwise_triton, sampling_triton

    return Kernels(
        bind=linear_gpu.bind,
        add_norm=rowwise_triton.add_norm,
        attend=attention_triton.attend,
        sample=sampling_triton.sample,
    )
