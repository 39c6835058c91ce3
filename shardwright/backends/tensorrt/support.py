"""The GPUs and precisions that TensorRT supports, by compute capability."""

from collections import Counter
from collections.abc import Iterable

from shardwright.models.delta_net import GatedDeltaNet
from shardwright.models.latent_attention import LatentAttention
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError
from shardwright.system.hardware import Gpu

OLDEST = (7, 5)
PORTABLE = ((8, 0), (8, 6), (8, 9), (12, 0), (12, 1))
"""Where a plan runs that TensorRT-RTX built for no GPU in particular."""
RTX_GPUS = (OLDEST, *PORTABLE)

_SINCE = {"bfloat16": (8, 0), "fp8": (8, 9)}
_SINCE_IN_RTX = _SINCE | {"float32": (8, 0), "int4": (8, 0)}
_INSTEAD = {"fp8": "int8 or smoothquant", "int4": "int8"}


def check_precisions(gpu: Gpu, dtype: str, scheme: Scheme, rtx: bool) -> None:
    since = _SINCE_IN_RTX if rtx else _SINCE
    stored = dict.fromkeys(format.element for format in scheme.distinct_formats)
    lacking = [name for name in (dtype, *stored) if gpu.capability < since.get(name, OLDEST)]
    if lacking:
        instead = (_INSTEAD.get(name, "model.dtype=float16") for name in lacking)
        raise ShardwrightError(
            f"{gpu.name} has no {' and no '.join(lacking)} in TensorRT{'-RTX' * rtx}. "
            f"Build with {' and '.join(instead)}, or with backend=torch."
        )


def left_to_torch(spec: ModelSpec) -> list[str]:
    """A sentence on the blocks that no plan expresses. Attention is never in one."""
    counts = Counter[str]()
    for layer in spec.layers:
        if layer.experts:
            counts["the router and the routed experts"] += 1
        if isinstance(layer.mixer, GatedDeltaNet):
            counts["the convolution and the delta rule"] += 1
        if isinstance(layer.mixer, LatentAttention):
            counts["the latent's projection to keys and values"] += 1
    blocks = [f"{what} in {count} of {len(spec.layers)} layers" for what, count in counts.items()]
    return (
        [f"These run in torch, outside the TensorRT plans: {'; '.join(blocks)}."] if blocks else []
    )


def check_formats(scheme: Scheme) -> None:
    """The graphs have no form for these."""
    for format in scheme.distinct_formats:
        if format.act_order or format.dtype or format.name == "fp8-block":
            name = f"{format.name} in activation order" if format.act_order else format.name
            if name == "fp8":
                name = "fp8 with float32 scales"
            remedy = {4: "int4", 8: "int8"}[format.bits]
            raise ShardwrightError(
                f"backend=tensorrt does not run {name}. Use backend=torch, or quantize={remedy}, "
                "which converts it."
            )


def listed(capabilities: Iterable[tuple[int, int]]) -> str:
    return ", ".join(f"{major}.{minor}" for major, minor in capabilities)
