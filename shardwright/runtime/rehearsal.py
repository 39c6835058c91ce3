"""Running a rank on stand-in weights, so that every kernel that it will need gets compiled."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.backends import KERNELS, triton_cache
from shardwright.engines import Manifest
from shardwright.kernels.operands import PAGE
from shardwright.models.decoder import Part
from shardwright.models.shards import rank_parts
from shardwright.planning.memory import graph_sizes
from shardwright.runtime.collectives import Collectives
from shardwright.runtime.machinery import RankMachinery
from shardwright.runtime.step import Options, Step
from shardwright.runtime.worker import Seat, Worker


def compile_kernels(manifest: Manifest, rank: int, folder: Path, scratch: Path) -> int:
    """Put the rank's Triton kernels in its folder. Returns how many there are."""
    # A later rank in the same process finds most kernels in memory, so they share one cache.
    compiled = _caches.setdefault("triton", scratch)
    triton_cache.compile_into(compiled)

    class StandIns(RankMachinery):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self._parts = rank_parts(self._layout, manifest.scheme)
            self._made: dict[tuple[str, tuple[int, ...]], Tensor] = {}

        def load(self, part: str) -> Part:
            return {
                shard.name: self._zeros(shard.dtype, shard.shape) for shard in self._parts[part]
            }

        def _zeros(self, dtype: str, shape: tuple[int, ...]) -> Tensor:
            if (dtype, shape) not in self._made:
                self._made[dtype, shape] = torch.zeros(
                    shape, dtype=getattr(torch, dtype), device=self._device
                )
            return self._made[dtype, shape]

    seat = Seat.take("cuda", rank, manifest.parallel.ranks)
    options = Options("cuda", cache_pages=2)
    worker = Worker(folder, manifest, rank, seat, _Alone(manifest.parallel.tp), options, StandIns)
    for count in graph_sizes(manifest.limits.max_batch_tokens):
        worker.launch(_prompts(count, min(PAGE, manifest.limits.max_seq_len)))
    torch.cuda.synchronize()
    return triton_cache.keep(compiled, folder / KERNELS)


_caches: dict[str, Path] = {}


def _prompts(count: int, longest: int) -> Step:
    """`count` tokens as short prompts. Their answers are not read, so they share one page."""
    tokens = np.zeros((4, count), np.int32)
    tokens[1] = (np.arange(count) - count) % longest
    lengths = np.array([count % longest] + [longest] * (count // longest), np.int32)
    return Step(tokens, lengths[lengths > 0], np.array([0]), [])


class _Alone(Collectives):
    def __init__(self, tp: int) -> None:
        self._tp = tp

    def all_gather(self, columns: Tensor) -> Tensor:
        return columns.repeat(1, self._tp)

    def send(self, hidden: Tensor) -> None:
        pass

    def receive(self, hidden: Tensor) -> None:
        pass
