"""Choosing between NVIDIA's two TensorRT libraries, and checking the chosen one before any work."""

import importlib
from dataclasses import dataclass
from importlib import metadata, util
from operator import attrgetter
from typing import Any

from shardwright import hardware
from shardwright.engines import Target
from shardwright.hardware import Gpu
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.quantization.scheme import Scheme


@dataclass(frozen=True)
class _Library:
    module: str
    extra: str
    oldest: tuple[int, ...]
    calls: tuple[str, ...] = ()


_RTX = _Library("tensorrt_rtx", "tensorrt-rtx", (1, 7), ("IBuilderConfig.set_compute_capability",))
_DATA_CENTRE = _Library("tensorrt", "tensorrt", (11,))
_LIBRARIES = {library.module: library for library in (_RTX, _DATA_CENTRE)}
_RTX_GPUS = ((7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1))
_CALLS = (
    "Builder.build_serialized_network",
    "Builder.create_optimization_profile",
    "OnnxParser.parse",
    "NetworkDefinitionCreationFlag.STRONGLY_TYPED",
    "Runtime.deserialize_cuda_engine",
    "ExecutionContextAllocationStrategy.USER_MANAGED",
    "ICudaEngine.device_memory_size_v2",
    "IExecutionContext.set_device_memory",
    "IExecutionContext.set_optimization_profile_async",
    "IExecutionContext.set_input_shape",
    "IExecutionContext.set_tensor_address",
    "IExecutionContext.execute_async_v3",
)


def choose(gpu: Gpu | None, device: Any, dtype: str, scheme: Scheme) -> Target:
    """The library that can build for `gpu`. With no GPU that is RTX, for its portable plan."""
    capability = gpu.capability if gpu else None
    present = capability in [local.capability for local in hardware.local_gpus()]
    if present and (util.find_spec(_DATA_CENTRE.module) or capability not in _RTX_GPUS):
        library = _DATA_CENTRE
    elif gpu is None or capability in _RTX_GPUS:
        library = _RTX
    else:
        raise ShardwrightError(
            f"TensorRT-RTX does not support {gpu.name}, and data-centre TensorRT builds only on "
            "the GPU itself. Build on that machine with the `tensorrt` extra, or use backend=torch."
        )
    for precision, least, used in (
        ("bfloat16", (8, 0), dtype == "bfloat16"),
        ("fp8", (8, 9), scheme.method == "fp8"),
    ):
        if gpu and used and gpu.capability < least:
            raise ShardwrightError(
                f"{gpu.name} has no {precision}, which TensorRT needs for this recipe. "
                "Use model.dtype=float16, and int8 or int4 in place of fp8."
            )
    return Target("tensorrt", device, library.module, _installed_version(library), capability)


def load(target: Target) -> Any:
    """Import the target's library, and see that it has everything that we call."""
    library = _LIBRARIES[str(target.library)]
    try:
        module = importlib.import_module(library.module)
    except (ImportError, OSError) as error:
        raise ShardwrightError(
            f"{library.module} does not load ({error}). {_remedy(library)}"
        ) from None
    for call in (*_CALLS, *library.calls):
        try:
            attrgetter(call)(module)
        except AttributeError:
            raise ShardwrightError(
                f"{library.module} {target.version} lacks {call}. {_remedy(library)}"
            ) from None
    return module


def why_plans_cannot_run(target: Target, device: str) -> str | None:
    """None if they can. Plans from another release of the library are an error."""
    if device != "cuda":
        return "there is no GPU"
    gpu = hardware.local_gpus()[0]
    if gpu.capability not in ([target.capability] if target.capability else _RTX_GPUS[1:]):
        return f"they are not built for {gpu.name}"
    if (installed := _installed_version(_LIBRARIES[str(target.library)])) != target.version:
        raise ShardwrightError(
            f"This engine's plans come from {target.library} {target.version}, and {installed} is "
            "installed. Repeat the command that built it: the weights are kept."
        )
    return None


def _installed_version(library: _Library) -> str:
    names = (library.module, f"{library.module}_cu13", f"{library.module}_cu12")
    found = [dist.version for name in names for dist in metadata.distributions(name=name)]
    missing = [name for name in (library.module, "onnx", "onnxruntime") if not util.find_spec(name)]
    if missing or not found:
        absent = (*missing, library.module)[0]
        raise ShardwrightError(
            f"backend=tensorrt needs {absent}, which is not installed. {_remedy(library)}"
        )
    if tuple(int(part) for part in found[0].split(".")[: len(library.oldest)]) < library.oldest:
        oldest = ".".join(map(str, library.oldest))
        raise ShardwrightError(
            f"{library.module} {found[0]} is too old: {oldest} is needed. {_remedy(library)}"
        )
    return found[0]


def _remedy(library: _Library) -> str:
    return f"Run `pip install --upgrade '.[{library.extra}]'` in Shardwright's checkout."
