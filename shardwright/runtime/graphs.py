"""CUDA graphs of a decoding step, one for each of the capture sizes."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.formats.floats import Array
from shardwright.kernels.capture_sizes import graph_sizes


class DecodeOutput(NamedTuple):
    hidden: Tensor
    sampled: Tensor | None
    """On the last pipeline stage."""


Decode = Callable[[Tensor], DecodeOutput]
"""A step of decodes, from a SchedulerOutput's `tokens` on the device."""


class DecodeGraphs:
    def __init__(self, max_batch_size: int, cache_groups: int, device: torch.device) -> None:
        self.sizes = graph_sizes(max_batch_size)
        # A padding token has the spare req_index, and the null block.
        self._padding = np.array([[0], [0], [max_batch_size]] + [[0]] * cache_groups, np.int32)
        self._stream = torch.cuda.Stream(device)
        # Largest first: the smaller graphs then fit in the memory that the largest has freed.
        self._inputs = {
            size: torch.from_numpy(self._padding.repeat(size, 1)).to(device)
            for size in reversed(self.sizes)
        }
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, DecodeOutput]] = {}

    def warm_up(self, decode: Decode) -> None:
        """Run each size once, so that kernels compile and libraries set up outside a capture."""
        with self._on_own_stream():
            for tokens in self._inputs.values():
                decode(tokens)

    def capture(self, decode: Decode) -> None:
        """A graph holds addresses, so the KV cache must be the final one."""
        pool = torch.cuda.graph_pool_handle()
        with self._on_own_stream():
            for size, tokens in self._inputs.items():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                output = decode(tokens)
                graph.capture_end()
                self._graphs[size] = graph, output

    def replay(self, tokens: Array) -> DecodeOutput:
        """The outputs have padding after the real rows, and the next replay overwrites them."""
        count = tokens.shape[1]
        size = self.sizes[bisect.bisect_left(self.sizes, count)]
        graph, output = self._graphs[size]
        padded = np.concatenate([tokens, self._padding.repeat(size - count, 1)], axis=1)
        self._inputs[size].copy_(torch.from_numpy(padded).pin_memory(), non_blocking=True)
        graph.replay()
        return output

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()
