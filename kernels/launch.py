"""What the Triton kernels share: facts about the GPU, and ways to follow each other closely."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def processors() -> int:
    if not torch.cuda.is_available():  # Triton's interpreter
        return 8
    return int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


@cache
def chained() -> dict[str, Any]:
    """Launch options. From Hopper on, a kernel may start while the one before it still runs."""
    return {"CHAINED": True, "launch_pdl": True} if capability() >= (9, 0) else {"CHAINED": False}


@triton.jit
def await_previous(CHAINED: tl.constexpr):
    """Before this point a chained kernel may read only weights, and must write nothing."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def arrives_last(Counter, programs):
    """Whether all the other programs have stored their parts. The counter is left at zero."""
    tl.debug_barrier()
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(Counter, 0)
    return last
