"""The torch backend: PyTorch's operators on a CPU, Triton and the vendor's matmuls on a GPU."""

import torch
from torch import Tensor

from shardwright.kernels.linear import Bound
from shardwright.kernels.suite import kernels_for
from shardwright.models.blocks import Block


class PyTorch:
    capturable = True

    def __init__(self, device: torch.device) -> None:
        self._kernels = kernels_for(device)

    def bind(self, block: Block[Tensor]) -> Bound:
        *inner, last = map(self._kernels.bind, block.linears)

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            for linear in inner:
                x = linear(x, None)
            return last(x, residual)

        return run if inner else last
