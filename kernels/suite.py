"""The set of kernels that a device runs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.kernels import attention_cpu, linear_cpu, sampling
from shardwright.kernels.attention import Attention, AttentionMetadata
from shardwright.kernels.linear import Bound
from shardwright.kernels.operands import Linear
from shardwright.kernels.sampling import SamplerState


@dataclass(frozen=True)
class Kernels:
    bind: Callable[[Linear[Tensor]], Bound]
    attend: Callable[[Tensor, AttentionMetadata, Attention], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, SamplerState], Tensor]


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return triton_kernels()
    return Kernels(linear_cpu.bind, attention_cpu.attend, sampling.sample)


def triton_kernels() -> Kernels:
    from shardwright.kernels import attention_triton, linear_gpu, sampling_triton

    return Kernels(linear_gpu.bind, attention_triton.attend, sampling_triton.sample)
