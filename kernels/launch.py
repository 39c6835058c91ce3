"""What the Triton kernels share: facts about the GPU, and ways to follow each other closely."""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeAlias, cast, overload

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Value: TypeAlias = tl.tensor
"""Inside a kernel: a pointer, a scalar, a block, a tuple of them, or None for an absent operand."""


class Kernel(Protocol):
    def __call__(self, *arguments: Value) -> Value: ...
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]: ...


class _Jit(Protocol):
    @overload
    def __call__(self, function: Callable[..., Value], /) -> Kernel: ...
    @overload
    def __call__(self, **options: list[str]) -> Callable[[Callable[..., Value]], Kernel]: ...


jit = cast(_Jit, triton.jit)


@cache
def processors() -> int:
    if not torch.cuda.is_available():  # Triton's interpreter
        return 8
    return int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


def has_fp8() -> bool:
    return capability() >= (8, 9) or not torch.cuda.is_available()


@cache
def chained() -> dict[str, Any]:
    """Launch options. From Hopper on, a kernel may start while the one before it still runs."""
    return {"CHAINED": True, "launch_pdl": True} if capability() >= (9, 0) else {"CHAINED": False}


@jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Before this point a kernel must not write, nor read what the one before it writes."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@jit
def arrives_last(Counter: Value, programs: Value) -> Value:
    """Whether all the other programs have stored their parts. The counter is left at zero."""
    tl.debug_barrier()
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(Counter, 0)
    return last
