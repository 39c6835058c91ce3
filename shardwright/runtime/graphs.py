"""CUDA graphs of a decoding step, one for each of a ladder of batch sizes."""

import bisect
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from shardwright.formats.floats import Array
from shardwright.kernels.capture_sizes import graph_sizes

_LOGITS_KEPT_UP_TO = 16  # validation reads them. Larger graphs give that memory back to the pool

Outputs = tuple[Tensor, Tensor | None]


class DecodeGraphs:
    def __init__(
        self, decode: Callable[[Tensor], Outputs], padding_index: int, device: torch.device
    ) -> None:
        """`decode` takes [4, size] tokens, and returns its result and the logits behind it."""
        self._padding = np.array([[0], [0], [padding_index], [0]], np.int32)
        self._sizes = graph_sizes(padding_index)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Outputs]] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # smaller graphs then fit in the largest's memory
                tokens, graph = (
                    torch.from_numpy(self._padding.repeat(size, 1)).to(device),
                    torch.cuda.CUDAGraph(),
                )
                decode(tokens)  # compiles, and lets the libraries set up, outside the capture
                graph.capture_begin(pool, capture_error_mode="thread_local")
                result, logits = decode(tokens)
                graph.capture_end()
                self._graphs[size] = (
                    graph,
                    tokens,
                    (result, logits if size <= _LOGITS_KEPT_UP_TO else None),
                )
                del logits
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def covers(self, count: int, wants_logits: bool) -> bool:
        return count <= _LOGITS_KEPT_UP_TO or not wants_logits

    def replay(self, tokens: Array) -> Outputs:
        """The outputs have padding after the real rows, and the next replay overwrites them."""
        count = tokens.shape[1]
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        graph, inputs, outputs = self._graphs[size]
        padded = np.concatenate([tokens, self._padding.repeat(size - count, 1)], axis=1)
        inputs.copy_(torch.from_numpy(padded).pin_memory(), non_blocking=True)
        graph.replay()
        return outputs
