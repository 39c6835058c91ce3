"""CUDA graphs of a decoding step, for each of the capture sizes.

A step is two graphs, the layers and then the head with the sampler. Token masks depend on the step
before, so the host makes them while the first graph runs, and uploads them before the second.
"""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.formats.floats import Array
from shardwright.kernels.capture_sizes import graph_sizes


class Decode(NamedTuple):
    """A step of decodes, with nothing in it that depends on the host."""

    run_layers: Callable[[Tensor], Tensor]
    """From a SchedulerOutput's `tokens` on the device to the hidden states."""
    sample: Callable[[Tensor, Tensor], Tensor] | None
    """From those tokens and hidden states. Only the last pipeline stage has it."""


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def replay(self) -> Tensor:
        self.graph.replay()
        return self.output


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
        self._layers: dict[int, _Graph] = {}
        self._samplers: dict[int, _Graph] = {}

    def warm_up(self, decode: Decode) -> None:
        """Run each size once, so that kernels compile and libraries set up outside a capture."""
        with self._on_own_stream():
            for tokens in self._inputs.values():
                hidden = decode.run_layers(tokens)
                if decode.sample:
                    decode.sample(tokens, hidden)

    def capture(self, decode: Decode) -> None:
        """A graph holds addresses, so the KV cache must be the final one."""
        pool = torch.cuda.graph_pool_handle()

        def captured(run: Callable[..., Tensor], *inputs: Tensor) -> _Graph:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            output = run(*inputs)
            graph.capture_end()
            return _Graph(graph, output)

        with self._on_own_stream():
            for size, tokens in self._inputs.items():
                layers = self._layers[size] = captured(decode.run_layers, tokens)
                if decode.sample:
                    self._samplers[size] = captured(decode.sample, tokens, layers.output)

    def run_layers(self, tokens: Array) -> Tensor:
        """The output has padding after the real rows, and the next step overwrites it."""
        count = tokens.shape[1]
        size = self._size(count)
        padded = np.concatenate([tokens, self._padding.repeat(size - count, 1)], axis=1)
        self._inputs[size].copy_(torch.from_numpy(padded).pin_memory(), non_blocking=True)
        return self._layers[size].replay()

    def sample(self, count: int) -> Tensor:
        """For the `count` tokens that `run_layers` was last given."""
        return self._samplers[self._size(count)].replay()[:count]

    def _size(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize()
