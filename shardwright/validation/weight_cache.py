"""Multiplying by a matrix that is read in blocks, which are kept while there is room."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from shardwright.checkpoints.reading import row_blocks
from shardwright.runtime.probe_plan import (
    REFERENCE_BLOCK_VALUES,
    REFERENCE_CACHE_BYTES,
    REFERENCE_READERS,
)
from shardwright.validation.matrices import Matrix


class WeightCache:
    """For one layer at a time. For a GPU, several threads read and dequantize ahead."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._kept: dict[Matrix, list[Tensor]] = {}
        self._budget = REFERENCE_CACHE_BYTES
        if self._on_gpu:
            torch.cuda.empty_cache()  # of what an engine in this process has left
            self._budget = torch.cuda.mem_get_info(device)[0] // 4
        self._room = self._budget

    def clear(self) -> None:
        self._kept, self._room = {}, self._budget

    def blocks(self, matrix: Matrix) -> Iterator[Tensor]:
        """float32 rows on the device."""
        if matrix not in self._kept:
            size = 4 * matrix.shape[0] * matrix.shape[1]
            if size > self._room:
                return self._read(matrix)
            self._kept[matrix], self._room = list(self._read(matrix)), self._room - size
        return iter(self._kept[matrix])

    def multiply(self, x: Tensor, matrix: Matrix, outputs: int) -> Tensor:
        """x @ matrix.T, for x of [tokens, inputs]. Rows past `outputs` are padding."""
        y, start = x.new_empty(len(x), matrix.shape[0]), 0
        for block in self.blocks(matrix):
            torch.mm(x, block.T, out=y[:, start : start + len(block)])
            start += len(block)
        return y[:, :outputs].contiguous()

    def _read(self, matrix: Matrix) -> Iterator[Tensor]:
        def read(rows: range) -> Tensor:
            return matrix.read(rows).to(self._device).float()

        blocks = row_blocks(range(matrix.shape[0]), matrix.shape[1], REFERENCE_BLOCK_VALUES)
        if not self._on_gpu:
            yield from map(read, blocks)
            return
        with ThreadPoolExecutor(REFERENCE_READERS) as readers:
            yield from readers.map(read, blocks)
