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


def has_fp8() -> bool:
    return capability() >= (8, 9) or not torch.cuda.is_available()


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
def prefetch(starts, BYTES: tl.constexpr, MOST: tl.constexpr, CHAINED: tl.constexpr):
    """Ask L2 for the first bytes after each pointer, to keep the memory busy between kernels."""
    if CHAINED and MOST > 0 and BYTES % 16 == 0:
        size = tl.full(starts.shape, BYTES if BYTES < MOST else MOST, tl.int32)
        # Every thread holds a copy of the pointers. Only the first of each copy asks.
        tl.inline_asm_elementwise(
            "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3; "
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r", [starts.to(tl.int64), size, tl.full(starts.shape, starts.shape[0], tl.int32)], tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def arrives_last(Counter, programs):
    """Whether all the other programs have stored their parts. The counter is left at zero."""
    tl.debug_barrier()
    last = tl.atomic_add(Counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(Counter, 0)
    return last
