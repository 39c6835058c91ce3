"""Choosing between NVIDIA's two TensorRT libraries, and checking the chosen one before any work."""

import importlib
import re
from dataclasses import dataclass
from importlib import metadata, util
from typing import Any

from shardwright.backends.tensorrt import api, support
from shardwright.engines.manifest import Device, Target
from shardwright.models.scheme import Scheme
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError
from shardwright.system.hardware import Gpu


@dataclass(frozen=True)
class Library:
    module: str
    extra: str
    oldest: tuple[int, ...]
    uses: tuple[str, ...]

    @property
    def remedy(self) -> str:
        return f"Run `pip install --upgrade '.[{self.extra}]'` in Shardwright's checkout."


RTX = Library("tensorrt_rtx", "tensorrt-rtx", (1, 7), api.COMMON + api.RTX)
DATA_CENTRE = Library("tensorrt", "tensorrt", (11,), api.COMMON + api.DATA_CENTRE)


def of(target: Target) -> Library:
    return RTX if target.library == RTX.module else DATA_CENTRE


def choose(gpu: Gpu | None, device: Device, dtype: str, scheme: Scheme) -> Target:
    """The library that can build for `gpu`. With no GPU that is RTX, for its portable plan."""
    library = _for_gpu(gpu) if gpu else RTX
    if gpu:
        support.check_precisions(gpu, dtype, scheme, rtx=library is RTX)
    version = _version(library)
    require_onnx(library)
    return Target("tensorrt", device, library.module, version, gpu.capability if gpu else None)


def load(target: Target) -> Any:
    """Import the target's library, and see that it has everything that we use."""
    library = of(target)
    try:
        module = importlib.import_module(library.module)
    except (ImportError, OSError) as error:
        raise ShardwrightError(
            f"{library.module} does not load ({error}). {library.remedy}"
        ) from None
    if lacking := next((use for use in library.uses if not api.offers(module, use)), None):
        raise ShardwrightError(
            f"{library.module} {target.version} lacks {lacking}. {library.remedy}"
        )
    return module


def fits_device(target: Target, device: str) -> bool:
    return device == "cuda" and hardware.local_gpus()[0].capability in _capabilities(target)


def why_plans_cannot_run(target: Target, device: str) -> str | None:
    """None if they can. Plans from another release of the library are an error."""
    if device != "cuda":
        return "there is no GPU"
    if not fits_device(target, device):
        gpu = hardware.local_gpus()[0]
        return (
            f"they are built for compute capability {support.listed(_capabilities(target))}, "
            f"and {gpu.name} has {support.listed([gpu.capability])}; build again with gpu=local"
        )
    if (installed := _version(of(target))) != target.version:
        raise ShardwrightError(
            f"This engine's plans come from {target.library} {target.version}, and {installed} is "
            "installed. Repeat the command that built it: the weights in the store are reused."
        )
    return None


def require_onnx(library: Library) -> None:
    for module in ("onnx", "onnxruntime"):
        if not util.find_spec(module):
            raise _missing(module, library)


def _capabilities(target: Target) -> tuple[tuple[int, int], ...]:
    return (target.capability,) if target.capability else support.PORTABLE


def _for_gpu(gpu: Gpu) -> Library:
    """Data-centre TensorRT tunes on the card itself, so it comes first where it can be used."""
    present = gpu.capability in [local.capability for local in hardware.local_gpus()[:1]]
    installed = present and _installed(DATA_CENTRE)
    if gpu.capability in support.RTX_GPUS:
        usable = installed and (_is_recent(installed, DATA_CENTRE) or not _installed(RTX))
        return DATA_CENTRE if usable else RTX
    if installed and gpu.capability >= support.OLDEST:
        return DATA_CENTRE
    if gpu.capability < support.OLDEST:
        way = f"and TensorRT needs compute capability {support.listed([support.OLDEST])}. Use"
    elif present:
        way = f"and data-centre TensorRT is not installed. {DATA_CENTRE.remedy} Or use"
    else:
        way = (
            "and data-centre TensorRT builds only on the GPU itself. Build on that machine with "
            "the `tensorrt` extra, or use"
        )
    raise ShardwrightError(f"TensorRT-RTX does not support {gpu.name}, {way} backend=torch.")


def _version(library: Library) -> str:
    if not (version := _installed(library)):
        raise _missing(library.module, library)
    if not _is_recent(version, library):
        oldest = ".".join(map(str, library.oldest))
        raise ShardwrightError(
            f"{library.module} {version} is too old: {oldest} is needed. {library.remedy}"
        )
    return version


def _installed(library: Library) -> str | None:
    """The version, read without loading the library."""
    names = (library.module, f"{library.module}_cu13", f"{library.module}_cu12")
    found = (dist.version for name in names for dist in metadata.distributions(name=name))
    return next(found, None) if util.find_spec(library.module) else None


def _is_recent(version: str, library: Library) -> bool:
    return tuple(map(int, re.findall(r"\d+", version))) >= library.oldest


def _missing(module: str, library: Library) -> ShardwrightError:
    return ShardwrightError(
        f"backend=tensorrt needs {module}, which is not installed. {library.remedy}"
    )
