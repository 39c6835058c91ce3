"""Sizing the KV cache at load, from the memory that a rank is measured to need for the rest."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from shardwright.models.layout import RankLayout
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.step import SchedulerOutput
from shardwright.system import resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.resources import format_size

_HOST_CACHE_SHARE = 0.25  # of the host's spare memory: unlike a GPU, it has other users
_REMEDY = "or load it with a smaller --max-seq-len or --max-batch-size, or with --kv-dtype int8"


@dataclass(frozen=True)
class DeviceInfo:
    """Where a rank runs, and the memory that is free for it there before it loads."""

    device: torch.device
    free_bytes: int
    ranks: int = 1
    """Those that share the device, in equal parts."""

    @classmethod
    def take(cls, device: str | None, rank: int, world: int) -> "DeviceInfo":
        """Ranks go to the GPUs round-robin."""
        if device == "cpu":
            return cls(torch.device("cpu"), resources.available_memory() // world, world)
        gpus = torch.cuda.device_count()
        torch.cuda.set_device(index := rank % gpus)
        torch.cuda.empty_cache()
        ranks = len(range(index, world, gpus))
        return cls(torch.device("cuda", index), torch.cuda.mem_get_info()[0] // ranks, ranks)


def dummy_step(num_tokens: int, num_sampled: int, config: CacheConfig) -> SchedulerOutput:
    """The fewest prompts of which `num_sampled` get a token. They all write to the null block."""
    prompts = max(num_sampled, math.ceil(num_tokens / config.limits.max_seq_len))
    lengths = (num_tokens + np.arange(prompts, dtype=np.int32)) // prompts
    tokens = np.zeros((3 + len(config.groups), num_tokens), np.int32)
    tokens[1] = np.concatenate([np.arange(length) for length in lengths])
    return SchedulerOutput(tokens=tokens, lengths=lengths, sampled=np.arange(num_sampled))


def transient_bytes(run: Callable[[], object]) -> int:
    """The GPU memory that `run` takes and gives back, the allocator's rounding included."""
    torch.cuda.empty_cache()
    run()
    torch.cuda.synchronize()
    peak = torch.cuda.memory_reserved()  # the allocator keeps what was freed
    torch.cuda.empty_cache()
    return peak - torch.cuda.memory_reserved()


def gpu_pages(
    config: CacheConfig, layout: RankLayout, info: DeviceInfo, gpu_fraction: float, reserve: int
) -> int:
    """From what is free now, less `reserve` bytes for steps, and the share that is not ours."""
    others = int(info.free_bytes * (1 - gpu_fraction))
    spare = torch.cuda.mem_get_info()[0] // info.ranks - others - reserve
    if missing := config.missing_bytes(layout, spare):
        raise ShardwrightError(
            f"This rank needs {format_size(missing)} more GPU memory than its share of the "
            f"{format_size(info.free_bytes)} that is free. Free the GPU, {_REMEDY}."
        )
    return config.pages_within(layout, spare)


def host_pages(config: CacheConfig, layout: RankLayout, info: DeviceInfo, weights: int) -> int:
    """Pages become resident only when they are used, so the least is never refused."""
    return config.pages_within(layout, int((info.free_bytes - weights) * _HOST_CACHE_SHARE))


@contextmanager
def out_of_memory_explained(info: DeviceInfo) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # On the host, torch's allocator raises a bare RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise ShardwrightError(
            f"This rank does not fit in the {format_size(info.free_bytes)} that is free for it on "
            f"{info.device}. Free some memory, {_REMEDY}."
        ) from None
