"""What the Triton kernels share: facts about the GPU, launch options and synchronization."""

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
    def __call__(self, *arguments: Value, **keywords: Value) -> Value: ...
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]: ...


class Jit(Protocol):
    @overload
    def __call__(self, function: Callable[..., Value], /) -> Kernel: ...
    @overload
    def __call__(self, **options: list[str]) -> Callable[[Callable[..., Value]], Kernel]: ...


jit = cast(Jit, triton.jit)


@cache
def num_sms() -> int:
    if not torch.cuda.is_available():  # Triton's interpreter
        return 8
    return int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def capability() -> tuple[int, int]:
    if not torch.cuda.is_available():  # the interpreter has fp8, and no PDL
        return (8, 9)
    return torch.cuda.get_device_capability()


@cache
def pdl_options() -> dict[str, Any]:
    """Programmatic dependent launch: from Hopper on, a kernel starts before the last one ends."""
    return {"USE_PDL": True, "launch_pdl": True} if capability() >= (9, 0) else {"USE_PDL": False}


@cache
def counters(device: torch.device) -> torch.Tensor:
    """For atomics between a kernel's programs. Each kernel leaves them at zero."""
    return torch.zeros(1 << 14, dtype=torch.int32, device=device)


@jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Before this point a kernel must not write, nor read what the one before it writes."""
    if USE_PDL:
        gdc_wait()
        gdc_launch_dependents()


@jit
def arrives_last(Counter: Value, programs: Value) -> Value:
    """Whether the other programs have stored their parts, as in split-K. Resets the counter."""
    tl.debug_barrier()
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(Counter, 0)
    return last
