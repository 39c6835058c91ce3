"""Backends decide how dense blocks are compiled and run. Everything else is the runtime's."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shardwright.engines import Target

if TYPE_CHECKING:
    import torch

    from shardwright.kernels.linear import Bound
    from shardwright.models.blocks import Block

KERNELS = "kernels"
"""The folder, in a rank's own, for its compiled Triton kernels."""


class Backend(Protocol):
    capturable: bool
    """Whether a CUDA graph can hold its blocks."""

    def bind(self, block: "Block[torch.Tensor]") -> "Bound": ...


def open_backend(folder: Path, target: Target, device: "torch.device") -> Backend:
    """The backend of the rank whose files are in `folder`."""
    if device.type == "cuda":
        from shardwright.backends import triton_cache

        triton_cache.prefer(folder / KERNELS)
    if target.backend == "torch":
        from shardwright.backends.pytorch import PyTorch

        return PyTorch(device)
    from shardwright.backends.tensorrt import library

    if library.why_plans_cannot_run(target, device.type) is None:
        from shardwright.backends.tensorrt.plans import Plans

        return Plans(folder, target, device)
    from shardwright.backends.tensorrt.stand_in import OnnxRuntime

    return OnnxRuntime(folder)
