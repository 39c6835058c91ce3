"""Backends decide how dense blocks are compiled and run. Everything else is the runtime's."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shardwright.engines.manifest import Manifest
from shardwright.system import hardware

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


def open_backend(folder: Path, manifest: Manifest, device: "torch.device") -> Backend:
    """The backend of the rank whose files are in `folder`."""
    if device.type == "cuda":
        from shardwright.backends import triton_cache

        triton_cache.prefer(folder / KERNELS)
    if manifest.target.backend == "torch":
        from shardwright.backends.pytorch import PyTorch

        return PyTorch(folder, manifest.target, device)
    return _tensorrt(folder, manifest, device)


def _tensorrt(folder: Path, manifest: Manifest, device: "torch.device") -> Backend:
    from shardwright.backends.tensorrt import library, support

    chosen = library.of(manifest.target)
    if library.why_plans_cannot_run(manifest.target, device.type) is None:
        from shardwright.backends.tensorrt.plans import Plans

        # A portable plan was built with no GPU to check against.
        gpu, dtype = hardware.local_gpus()[0], manifest.spec.dtype
        support.check_precisions(gpu, dtype, manifest.scheme, rtx=chosen is library.RTX)
        return Plans(folder, manifest, device)
    library.require_onnx(chosen)
    from shardwright.backends.tensorrt.stand_in import OnnxRuntime

    return OnnxRuntime(folder)
