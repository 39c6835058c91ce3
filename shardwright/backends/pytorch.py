"""The torch backend's blocks at work: PyTorch's operators on a CPU, Triton and cuBLAS on a GPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardwright.engines.manifest import Target
from shardwright.kernels.linear import Bound, bind_in_order
from shardwright.kernels.suite import kernels_for
from shardwright.models.ops import DenseBlock
from shardwright.system import files

TUNING = "tuning.json"
"""In a rank's folder: the fastest kernel config for each layer on the target GPU."""


class PyTorch:
    capturable = True

    def __init__(self, folder: Path, target: Target, device: torch.device) -> None:
        self._bind = kernels_for(device).bind
        on_target = (
            device.type == "cuda" and torch.cuda.get_device_capability() == target.capability
        )
        if on_target and (folder / TUNING).exists():
            from shardwright.kernels import linear_gpu

            tuning = files.read_json(folder / TUNING, dict[str, linear_gpu.KernelConfig])
            self._bind = partial(linear_gpu.bind, tuning=tuning)

    def bind(self, block: DenseBlock[Tensor]) -> Bound:
        *inner, last = (bind_in_order(one, self._bind) for one in block.linears.values())

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            for linear in inner:
                x = linear(x, None)
            return last(x, residual)

        return run if inner else last


def write_tuning(blocks: Sequence[DenseBlock[Tensor]], folder: Path, threads: int) -> None:
    from shardwright.kernels.tuning import tune

    layers = []
    for block in blocks:
        *inner, last = block.linears.values()
        layers += [*((linear, False) for linear in inner), (last, block.residual)]
    files.write_json(folder / TUNING, tune(layers, getattr(torch, last.gemm.dtype), threads))
