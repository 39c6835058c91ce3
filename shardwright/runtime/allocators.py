"""For each kind of cache: which blocks a sequence needs, which it can reuse, and when they go."""

import math
from typing import Protocol

from shardwright.kernels.operands import PAGE
from shardwright.models.caches import CacheKind, FullAttention, SlidingWindow
from shardwright.runtime.block_pool import NULL_BLOCK, BlockPool


class Allocator(Protocol):
    """For one cache group. A sequence has an entry in `blocks` for each PAGE of its tokens."""

    def match_prefix(self, block_hashes: list[bytes], limit: int) -> int:
        """The most leading blocks, up to `limit`, that the prefix cache lets a sequence skip."""

    def acquire_prefix(self, block_hashes: list[bytes], count: int) -> list[int]:
        """The `blocks` of a sequence that skips `count` of them."""

    def table_length(self, stop: int, known: int) -> int:
        """How many `blocks` a step up to position `stop` needs, when `known` tokens are known."""

    def release(self, blocks: list[int], position: int) -> None:
        """Free the blocks that no token from `position` on will read."""


class FullAttentionAllocator:
    def __init__(self, pool: BlockPool, group: int) -> None:
        self._pool, self._group = pool, group

    def match_prefix(self, block_hashes: list[bytes], limit: int) -> int:
        misses = (n for n in range(limit) if (self._group, block_hashes[n]) not in self._pool)
        return next(misses, limit)

    def acquire_prefix(self, block_hashes: list[bytes], count: int) -> list[int]:
        return [self._pool.acquire((self._group, one)) for one in block_hashes[:count]]

    def table_length(self, stop: int, known: int) -> int:
        """A prompt gets all its blocks at once, so that it cannot run out halfway."""
        return math.ceil(max(stop, known) / PAGE)

    def release(self, blocks: list[int], position: int) -> None:
        pass


class SlidingWindowAllocator:
    """Blocks that have left the window are NULL_BLOCK."""

    def __init__(self, pool: BlockPool, group: int, window: int) -> None:
        self._pool, self._group, self._window = pool, group, window

    def match_prefix(self, block_hashes: list[bytes], limit: int) -> int:
        """Only the window before the first computed token has to be cached."""
        count = limit
        for n in reversed(range(limit)):
            if n < self._first_needed(count * PAGE):
                break
            if (self._group, block_hashes[n]) not in self._pool:
                count = n
        return count

    def acquire_prefix(self, block_hashes: list[bytes], count: int) -> list[int]:
        first = self._first_needed(count * PAGE)
        window = [self._pool.acquire((self._group, one)) for one in block_hashes[first:count]]
        return [NULL_BLOCK] * first + window

    def table_length(self, stop: int, known: int) -> int:
        return math.ceil(stop / PAGE)

    def release(self, blocks: list[int], position: int) -> None:
        stop = start = self._first_needed(position)
        while start > 0 and blocks[start - 1] != NULL_BLOCK:
            start -= 1
        self._pool.expire(blocks[start:stop])
        blocks[start:stop] = [NULL_BLOCK] * (stop - start)

    def _first_needed(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // PAGE


def allocator_for(kind: CacheKind, pool: BlockPool, group: int) -> Allocator:
    match kind:
        case FullAttention():
            return FullAttentionAllocator(pool, group)
        case SlidingWindow(window):
            return SlidingWindowAllocator(pool, group, window)
