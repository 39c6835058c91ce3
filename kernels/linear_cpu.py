"""PyTorch's CPU kernels for packed weights, which beat widening them when tokens are few."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.kernels import linear as plain
from shardwright.kernels.operands import Linear

_Kernel = Callable[[Tensor], Tensor]


def bind(layer: Linear[Tensor]) -> plain.Bound:
    kernel, most_tokens = _kernel(layer)

    def multiply(x: Tensor, layer: Linear[Tensor]) -> Tensor:
        return kernel(x) if kernel and len(x) <= most_tokens else plain.matmul(x, layer)

    return partial(plain.linear, layer=layer, multiply=multiply)


def _kernel(layer: Linear[Tensor]) -> tuple[_Kernel | None, int]:
    """A kernel that takes these weights, and the most tokens for which it is the faster way."""
    weight, scale = layer.weight, layer.scale
    if scale is None:
        return partial(F.linear, weight=weight), 1 << 30 if weight.dtype == torch.float32 else 6
    # The packed kernels are vectorised for bfloat16 alone.
    if scale.dtype == torch.bfloat16 and weight.shape[1] % 16 == 0 and layer.zero is None:
        if weight.dtype == torch.int8 and scale.shape[1] == 1:
            row_scale = scale.flatten()
            return lambda x: torch._weight_int8pack_mm(x, weight, row_scale), 32
        group = 2 * weight.shape[1] // scale.shape[1]
        if weight.dtype == torch.uint8 and group in (32, 64, 128, 256) and len(weight) % 16 == 0:
            return _Int4(weight, scale, group), 32
    return None, 0


class _Int4:
    """The kernel has a layout of its own, which is made when a short step first needs it."""

    def __init__(self, weight: Tensor, scale: Tensor, group: int) -> None:
        self._weight, self._scale, self._group = weight, scale, group
        self._packed: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is None:
            blocks = (torch.stack([w & 15, w >> 4], -1).flatten(1) for w in self._weight.split(512))
            packed = [torch._convert_weight_to_int4pack_for_cpu(block.int(), 1) for block in blocks]
            scales = self._scale.T
            self._packed = torch.cat(packed), torch.stack([scales, torch.zeros_like(scales)], -1)
        return torch._weight_int4pack_mm_for_cpu(x, self._packed[0], self._group, self._packed[1])
