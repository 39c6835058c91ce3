"""Which kernels run which weight formats on which hardware, and the memory that they take.

The binding code takes its kernels from here and `plan` asks here, so the two cannot disagree.
This module is free of torch: it names a kernel's code, which is imported when a layer is bound.
"""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any, Literal

from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import Element
from shardwright.kernels import footprints
from shardwright.kernels.operands import Gemm
from shardwright.system.errors import ShardwrightError

Capability = tuple[int, int]
"""A GPU's compute capability. Where one is optional, None is the CPU."""

FP8_CAPABILITY = (8, 9)
"""The first with fp8 instructions. Before it, fp8 weights are decoded from their bits."""

_FLOATS: tuple[Dtype, ...] = ("float32", "float16", "bfloat16")
_HALVES: tuple[Dtype, ...] = ("float16", "bfloat16")
_QUANTIZED: tuple[Element, ...] = ("int8", "int4", "fp8", "fp4")
_OLDEST_GPU = (7, 0)
_NEWEST_GPU = (99, 9)
_HOPPER = (9, 0)


@dataclass(frozen=True, kw_only=True)
class LinearKernel:
    name: str
    bind: str
    """Its "module:function" in this package, which takes a layer and the items of a tiling."""
    tilings: str | None = None
    """The "module:function" that lists the tilings to try for a Gemm and a number of tokens."""
    kind: Literal["matvec", "gluon", "matmul", "w8a8"] = "matmul"
    """Tuning chooses among kernels of one kind. Those of "w8a8" quantize the activations."""

    elements: tuple[Element, ...]
    dtypes: tuple[Dtype, ...] = _FLOATS
    capabilities: tuple[Capability, Capability] | None = (_OLDEST_GPU, _NEWEST_GPU)
    """The first and the last. None is the CPU."""
    accepts: Callable[[Gemm], bool] = lambda gemm: True
    """Its demands on shapes and groups."""
    grouped: bool = False
    """It also runs a stack of experts. The limits on tokens then concern a tile."""
    min_tokens: int = 1
    max_tokens: int = sys.maxsize
    preferred_tokens: int = sys.maxsize
    """For more, it is taken only if tuning finds it faster than the others."""

    step_bytes: Callable[[Gemm, int], int]
    """The most that a call on so many tokens has allocated at once, its output included."""
    extra_bytes: Callable[[Gemm], int] = lambda gemm: 0
    """What a bound layer holds beyond the size of its stored weights."""

    def runs(self, gemm: Gemm, capability: Capability | None) -> bool:
        if self.capabilities is None or capability is None:
            on_hardware = self.capabilities is None and capability is None
        else:
            on_hardware = self.capabilities[0] <= capability <= self.capabilities[1]
        return (
            on_hardware
            and gemm.format.element in self.elements
            and gemm.dtype in self.dtypes
            and gemm.dtype == gemm.format.compute_dtype
            and (self.grouped or not gemm.experts)
            and self.accepts(gemm)
        )


def load(function: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{function}")


def linear_kernels(gemm: Gemm, capability: Capability | None, tokens: int) -> list[LinearKernel]:
    """The kernels that may run a step. The first is the one to take with no measurement."""
    found = [
        kernel
        for kernel in KERNELS
        if kernel.runs(gemm, capability) and kernel.min_tokens <= tokens <= kernel.max_tokens
    ]
    if not found:
        raise ShardwrightError(_refusal(gemm, capability))
    rivals = [kernel for kernel in found if kernel.kind == found[0].kind]
    return sorted(rivals, key=lambda kernel: tokens > kernel.preferred_tokens)


def check_linear(gemm: Gemm, capability: Capability | None) -> None:
    """Refuse a layer that some step could not run."""
    for tokens in (1, sys.maxsize):
        linear_kernels(gemm, capability, tokens)


def step_bytes(gemm: Gemm, capability: Capability | None, tokens: int) -> int:
    """The peak of a call on up to so many tokens, with its output, whatever tuning chooses."""
    sizes = {min(tokens, kernel.max_tokens) for kernel in KERNELS}
    return max(
        kernel.step_bytes(gemm, size)
        for size in sizes
        for kernel in linear_kernels(gemm, capability, size)
    )


def extra_weight_bytes(gemm: Gemm, capability: Capability | None) -> int:
    """What a bound layer keeps beyond its stored size. A weight that is shared stays as well."""
    return linear_kernels(gemm, capability, 1)[0].extra_bytes(gemm)


def check_kv_dtype(kv_dtype: str, capability: Capability | None) -> None:
    if kv_dtype == "fp8" and capability is not None and capability < FP8_CAPABILITY:
        raise ShardwrightError(
            f"An fp8 KV cache needs compute capability {_dotted(FP8_CAPABILITY)}, and this GPU "
            f"has {_dotted(capability)}. Use kv_dtype=int8, which is as small, or auto."
        )


def shared_memory_bytes(capability: Capability) -> int:
    """The most that one program may use, by the CUDA programming guide."""
    if capability < (8, 0):
        return 64 << 10
    if capability in ((8, 0), (8, 7)):
        return 163 << 10
    if capability[0] in (9, 10, 11):
        return 227 << 10
    return 99 << 10


def _refusal(gemm: Gemm, capability: Capability | None) -> str:
    where = "a CPU" if capability is None else f"compute capability {_dotted(capability)}"
    cause = f"No kernel runs {gemm.format.element} weights with {gemm.dtype} activations on {where}"
    dtypes = [
        dtype
        for dtype in _FLOATS
        if any(kernel.runs(replace(gemm, dtype=dtype), capability) for kernel in KERNELS)
    ]
    if dtypes:
        return f"{cause}. They run with dtype={' or '.join(dtypes)}."
    oldest = [
        kernel.capabilities[0]
        for kernel in KERNELS
        if kernel.capabilities and kernel.runs(gemm, kernel.capabilities[0])
    ]
    if oldest:
        return f"{cause}. They run on a GPU of compute capability {_dotted(min(oldest))} or more."
    elements = dict.fromkeys(element for kernel in KERNELS for element in kernel.elements)
    return f"{cause}. There are kernels for {', '.join(elements)}."


def _dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


@cache
def _has_gluon() -> bool:
    """Gluon's interface still changes. With any other Triton, the portable kernels run."""
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:  # a machine that only plans
        return False
    return version.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def _is_w8a8(gemm: Gemm) -> bool:
    """The scales must factor out of the product: one for each token and one for each row."""
    stored = gemm.format
    has_row_scales = gemm.group_size == gemm.columns and not stored.zero_point
    return stored.activations == stored.element and has_row_scales


def _suits_cublas_w8a8(gemm: Gemm) -> bool:
    return _is_w8a8(gemm) and gemm.rows % 16 == 0 and gemm.columns % 16 == 0


def _suits_mma(gemm: Gemm) -> bool:
    if gemm.format.element == "fp4":
        return _has_gluon() and gemm.group_size in (16, 32) and gemm.columns % 32 == 0
    return _has_gluon() and gemm.block_k >= 32


def _suits_wgmma(gemm: Gemm) -> bool:
    """It rounds a group's scale to the activations' dtype, and float16 has too little range."""
    scales_fit = gemm.dtype in ("bfloat16", gemm.format.scale_dtype)
    return _has_gluon() and gemm.block_k >= 64 and scales_fit


_MMA = LinearKernel(
    name="mma",
    bind="mma_gluon:bind",
    tilings="mma_gluon:tilings",
    kind="gluon",
    elements=_QUANTIZED,
    dtypes=_HALVES,
    capabilities=(_HOPPER, _HOPPER),
    accepts=_suits_mma,
    grouped=True,
    max_tokens=8,
    step_bytes=footprints.direct_bytes,
)
_TRITON_W8A8 = LinearKernel(
    name="matmul_w8a8",
    bind="matmul_triton:bind_w8a8",
    tilings="tilings:for_w8a8",
    kind="w8a8",
    elements=("int8",),
    dtypes=_HALVES,
    capabilities=((8, 0), _NEWEST_GPU),
    accepts=lambda gemm: _is_w8a8(gemm) and gemm.block_k >= 32,
    grouped=True,
    max_tokens=256,
    preferred_tokens=128,
    step_bytes=footprints.split_k_bytes,
)
_TRITON_MATMUL = LinearKernel(
    name="matmul",
    bind="matmul_triton:bind",
    tilings="tilings:for_matmul",
    elements=(*_HALVES, *_QUANTIZED),
    dtypes=_HALVES,
    capabilities=((8, 0), _NEWEST_GPU),
    accepts=lambda gemm: gemm.block_k >= {"int4": 64, "fp4": 16}.get(gemm.format.element, 32),
    grouped=True,
    max_tokens=256,
    step_bytes=footprints.split_k_bytes,
)
_CUBLAS_FP8 = LinearKernel(
    name="cublas_fp8",
    bind="cublas:bind_fp8",
    kind="w8a8",
    elements=("fp8",),
    dtypes=("float16",),
    capabilities=(FP8_CAPABILITY, _NEWEST_GPU),
    accepts=_suits_cublas_w8a8,
    step_bytes=footprints.wide_product_bytes,
)

KERNELS = (
    # One token's experts are small matrices, which this is quicker to start on.
    replace(
        _MMA,
        elements=("int8", "fp8"),
        accepts=lambda gemm: gemm.experts > 0 and _suits_mma(gemm),
        max_tokens=1,
    ),
    LinearKernel(
        name="matvec",
        bind="matvec_triton:bind",
        tilings="tilings:for_matvec",
        kind="matvec",
        elements=(*_FLOATS, "int8", "int4", "fp8"),
        accepts=lambda gemm: gemm.format.element != "int4" or gemm.is_repacked_on_gpu,
        grouped=True,
        max_tokens=1,
        step_bytes=footprints.direct_bytes,
    ),
    _MMA,
    _TRITON_W8A8,
    replace(_TRITON_W8A8, elements=("fp8",), capabilities=(FP8_CAPABILITY, _NEWEST_GPU)),
    LinearKernel(
        name="cublas_int8",
        bind="cublas:bind_int8",
        kind="w8a8",
        elements=("int8",),
        capabilities=((7, 5), _NEWEST_GPU),
        accepts=_suits_cublas_w8a8,
        min_tokens=17,  # as torch._int_mm demands
        step_bytes=footprints.wide_product_bytes,
    ),
    LinearKernel(
        name="cublas_fp8_rowwise",
        bind="cublas:bind_fp8_rowwise",
        kind="w8a8",
        elements=("fp8",),
        dtypes=("bfloat16",),
        capabilities=((9, 0), _NEWEST_GPU),  # on 8.9, torch 2.11's ignores the current stream
        accepts=_suits_cublas_w8a8,
        step_bytes=footprints.scaled_product_bytes,
    ),
    _CUBLAS_FP8,
    replace(_CUBLAS_FP8, dtypes=("bfloat16",), capabilities=(FP8_CAPABILITY, FP8_CAPABILITY)),
    LinearKernel(
        name="cublas", bind="cublas:bind", elements=_FLOATS, step_bytes=footprints.cublas_bytes
    ),
    replace(_MMA, min_tokens=9, max_tokens=16),  # at these sizes, W8A8 is faster where it applies
    LinearKernel(
        name="wgmma",
        bind="wgmma_gluon:bind",
        tilings="wgmma_gluon:tilings",
        kind="gluon",
        elements=("int4", "int8", "fp8"),
        dtypes=_HALVES,
        capabilities=(_HOPPER, _HOPPER),
        accepts=_suits_wgmma,
        grouped=True,
        min_tokens=9,
        max_tokens=512,
        step_bytes=footprints.split_k_bytes,
    ),
    _TRITON_MATMUL,
    # Triton does not use Turing's tensor cores, so longer steps are left to cuBLAS there.
    replace(_TRITON_MATMUL, dtypes=("float16",), capabilities=((7, 5), (7, 5)), max_tokens=32),
    # cuBLAS cannot run a stack, so the general forms of the matmul take what is left.
    replace(
        _TRITON_MATMUL,
        elements=(*_FLOATS, *_QUANTIZED),
        dtypes=_FLOATS,
        capabilities=(_OLDEST_GPU, _NEWEST_GPU),
        accepts=lambda gemm: gemm.experts > 0,
    ),
    LinearKernel(
        name="cublas_dequantized",
        bind="cublas:bind",
        elements=_QUANTIZED,
        step_bytes=footprints.cublas_bytes,
    ),
    LinearKernel(
        name="embedding_bag",
        bind="linear_cpu:bind_embedding_bag",
        elements=(*_FLOATS, "int8"),
        capabilities=None,
        accepts=lambda gemm: gemm.group_size == gemm.columns and not gemm.format.zero_point,
        step_bytes=footprints.cpu_bytes,
        extra_bytes=footprints.bag_extra_bytes,
    ),
    LinearKernel(
        name="int4pack",
        bind="linear_cpu:bind_int4pack",
        elements=("int4",),
        dtypes=("bfloat16",),  # the operator is vectorised for no other
        capabilities=None,
        accepts=lambda gemm: (
            gemm.group_size in (32, 64, 128, 256)
            and gemm.rows % 16 == 0
            and not gemm.format.zero_point
        ),
        step_bytes=footprints.cpu_bytes,
        extra_bytes=footprints.int4pack_extra_bytes,
    ),
    LinearKernel(
        name="dequantized",
        bind="linear_cpu:bind_as_stored",
        elements=(*_FLOATS, *_QUANTIZED),
        capabilities=None,
        step_bytes=footprints.cpu_bytes,
    ),
)
"""In order of preference."""
