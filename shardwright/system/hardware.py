"""The GPUs of this machine, found without importing torch."""

import contextlib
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
    """Bytes a second, by the data sheet. For a MIG slice, that of its whole card."""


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
    if device != "cpu" and not local_gpus() and torch_has_cuda():
        _refuse_unknown_slice()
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


def _refuse_unknown_slice() -> None:
    """Whoever names a slice means to use it, so `auto` must not take the CPU."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()).startswith("MIG-"):
        raise ShardwrightError(
            f"CUDA_VISIBLE_DEVICES={visible} names no MIG slice of this machine. Take a name from "
            "`nvidia-smi -L`, or use device=cpu."
        )


@cache
def _handles() -> list[Any]:
    """NVML's handle of each device that CUDA will see: a whole card, or a MIG slice of one."""
    if not torch_has_cuda():
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    cards = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(cards)))))
    handles = []
    for name in map(str.strip, visible.split(",")):
        if (handle := _named(name, cards)) is None:
            break  # CUDA ignores everything from the first name that it does not know
        handles.append(handle)
    # Given MIG slices, CUDA offers no whole card, and with most drivers only the first slice.
    slices = [piece for handle in handles for piece in _slices(handle)]
    return slices[:1] or handles


def _named(name: str, cards: list[Any]) -> Any:
    """The device for an index, GPU-UUID, MIG-UUID or MIG-GPU-UUID/GI/CI, or else None."""
    import pynvml

    if name.isdecimal():
        return cards[int(name)] if int(name) < len(cards) else None
    if not name.startswith(("GPU-", "MIG-")):
        return None
    for card in cards:
        uuid = pynvml.nvmlDeviceGetUUID(card)
        if uuid.startswith(name):
            return card
        for piece in _slices(card):
            instance = pynvml.nvmlDeviceGetGpuInstanceId(piece)
            old_name = f"MIG-{uuid}/{instance}/{pynvml.nvmlDeviceGetComputeInstanceId(piece)}"
            if name == old_name or pynvml.nvmlDeviceGetUUID(piece).startswith(name):
                return piece
    return None


def _slices(handle: Any) -> list[Any]:
    """The MIG slices of a card. A slice stands for itself."""
    import pynvml

    slices = []
    with contextlib.suppress(pynvml.NVMLError):  # a card without MIG
        if pynvml.nvmlDeviceIsMigDeviceHandle(handle):
            return [handle]
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with contextlib.suppress(pynvml.NVMLError):  # no slice has that index
                slices.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    return slices


def _describe(handle: Any) -> Gpu:
    import pynvml

    card = handle
    if _slices(handle):  # only the card answers about its capability and its clock
        card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    return Gpu(
        name=pynvml.nvmlDeviceGetName(handle),
        memory_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(card)),
        bandwidth=2e6 * megahertz * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8,
    )
