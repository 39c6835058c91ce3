"""The checks that `doctor` runs in a child process, as loading a library can crash or hang."""

import importlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import util
from typing import Literal

from shardwright.system import framing, hardware, mpi
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.processes import parent_socket
from shardwright.system.resources import format_size

_TORCH = "Run `pip install --force-reinstall torch`."
_DRIVER = "Repair or update the NVIDIA driver until `nvidia-smi` works, or use device=cpu."
_TRITON = "Reinstall torch's CUDA build, which brings the Triton that fits it."
_TENSORRT = "For backend=tensorrt, install Shardwright's `tensorrt-rtx` or `tensorrt` extra."


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "note", "failed"]
    """A note is something that only some recipes need."""
    detail: str
    remedy: str | None = None


def _mpi_library() -> Finding:
    return Finding("ok", mpi.load())


def _torch() -> Finding:
    import torch

    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU build"
    devices = ["cpu", *(f"cuda:{index}" for index in range(len(hardware.local_gpus())))]
    for device in devices:
        try:
            ones = torch.ones(8, 8, device=device)
            total = (ones @ ones).sum().item()
        except RuntimeError as error:
            cause = f"{torch.__version__} fails on {device}: {str(error).splitlines()[0]}"
            return Finding(
                "failed", cause, "Install a build of torch that fits the GPU and driver."
            )
        if total != 8**3:
            return Finding("failed", f"a product of matrices is wrong on {device}", _TORCH)
    return Finding("ok", f"{torch.__version__}, {build}; computes on {', '.join(devices)}")


def _driver() -> Finding:
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return Finding(
            "note", "none: engines run on the CPU", "For a GPU, install NVIDIA's driver."
        )
    version = pynvml.nvmlSystemGetDriverVersion()
    if not hardware.torch_has_cuda():
        return Finding("note", f"{version}, which torch cannot use", "Install torch's CUDA build.")
    if not (gpus := hardware.local_gpus()):
        return Finding("note", f"{version}, and no GPU is visible", "Check CUDA_VISIBLE_DEVICES.")
    cards = ", ".join(f"{gpu.name} ({format_size(gpu.memory_bytes)})" for gpu in gpus)
    return Finding("ok", f"{version}: {cards}")


def _triton() -> Finding:
    needed = bool(hardware.local_gpus())
    if not util.find_spec("triton"):
        if needed:
            return Finding("failed", "not installed", _TRITON)
        return Finding("note", "not installed", "Only a GPU needs it: torch's CUDA build has it.")
    version = importlib.import_module("triton").__version__
    if needed and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        return Finding("failed", f"{version} finds no C compiler", "Install gcc, or set CC.")
    return Finding("ok", version)


def _tensorrt() -> Finding:
    from shardwright.backends.tensorrt import library
    from shardwright.models.scheme import Scheme

    if not any(map(util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        return Finding("note", "not installed", _TENSORRT)
    gpu = next(iter(hardware.local_gpus()), None)
    try:
        target = library.choose(gpu, "auto", "float16", Scheme())
        library.load(target)
    except ShardwrightError as error:
        return Finding("note", f"backend=tensorrt cannot be used here. {error}")
    return Finding("ok", f"{target.library} {target.version}")


PROBES: dict[str, tuple[Callable[[], Finding], str]] = {
    "MPI library": (_mpi_library, mpi.REINSTALL),
    "torch": (_torch, _TORCH),
    "driver": (_driver, _DRIVER),
    "Triton": (_triton, _TRITON),
    "TensorRT": (_tensorrt, _TENSORRT),
}
"""Each check, with the remedy to show if it raises or crashes."""


def caught(check: Callable[[], Finding], remedy: str | None) -> Finding:
    try:
        return check()
    except ShardwrightError as error:  # it has its own remedy
        return Finding("failed", str(error))
    except Exception as error:
        return Finding("failed", describe(error), remedy)


def main(name: str) -> None:
    with parent_socket() as connection:
        connection.sendall(framing.encode(caught(*PROBES[name])))
