"""The GPUs of this machine, found without importing torch."""

import math
import os
import platform
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path
from typing import Any

from shardwright.system import resources
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    bandwidth: float
    """Bytes a second, by the data sheet."""


@cache
def torch_has_cuda() -> bool:
    spec = util.find_spec("torch")
    return bool(
        spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists()
    )


@cache
def local_gpus() -> tuple[Gpu, ...]:
    """The GPUs that torch could use here."""
    return tuple(map(_describe, _handles()))


def free_for_each(ranks: int) -> int:
    """The GPU memory that is free for each rank, when the ranks go round the local GPUs."""
    import pynvml

    free: list[int] = [pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in _handles()[:ranks]]
    return min(free) // math.ceil(ranks / len(free))


def settle_device(device: str) -> str:
    if device == "cpu" or (device == "auto" and not local_gpus()):
        return "cpu"
    if not local_gpus():
        cause = "no GPU is visible" if torch_has_cuda() else "this is the CPU build of torch"
        raise ShardwrightError(f"device={device} cannot be used: {cause}. Use device=cpu or auto.")
    return "cuda"


def target_gpu(named: dict[str, Any], device: str) -> Gpu | None:
    """The card that the `gpu` group names, or for `local` the one that the engine will run on."""
    if named["name"] == "local":
        return local_gpus()[0] if settle_device(device) == "cuda" else None
    major, minor = named["capability"]
    return Gpu(
        named["name"], named["memory_mib"] << 20, (major, minor), named["bandwidth_gbps"] * 1e9
    )


def is_here(named: dict[str, Any], device: str) -> bool:
    """Whether the target GPU, or one of its generation, is present to compile kernels on."""
    gpu = target_gpu(named, device)
    return bool(
        gpu and settle_device(device) == "cuda" and gpu.capability == local_gpus()[0].capability
    )


def numerics(device: str) -> list[object]:
    """What decides the last bits of a model's output here."""
    if settle_device(device) == "cpu":
        return ["cpu", platform.machine(), metadata.version("torch")]
    return [local_gpus(), metadata.version("torch"), metadata.version("triton")]


def machine(device: str) -> list[object]:
    """What a timing belongs to."""
    return [platform.node(), resources.cores(), *numerics(device)]


@cache
def _handles() -> list[Any]:
    if not torch_has_cuda():
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return handles
    return [
        handle
        for wanted in filter(None, map(str.strip, visible.split(",")))
        for index, handle in enumerate(handles)
        if wanted == str(index)
        or (wanted[0] == "G" and pynvml.nvmlDeviceGetUUID(handle).startswith(wanted))
    ]


def _describe(handle: Any) -> Gpu:
    import pynvml

    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
    return Gpu(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        2e6 * megahertz * pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8,
    )
