"""The scheduler's side of the KV cache: every group's blocks for each running sequence."""

from collections.abc import Collection
from itertools import chain, zip_longest

import numpy as np

from shardwright.kernels.operands import PAGE
from shardwright.runtime.allocators import Allocator, allocator_for
from shardwright.runtime.block_pool import NULL_BLOCK, BlockPool
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.sequence import Sequence
from shardwright.runtime.state_manager import StateManager

_HOST_EXPIRED_PAGES = 24
"""What has left a window stays in the prefix cache, for prompts that branch off there. On a GPU
that is free. Host memory becomes resident as it is used, so there only the latest pages stay."""


class KVCacheManager:
    """Steps run in order, so a freed block may go to a later step while this one is in flight."""

    def __init__(self, config: CacheConfig, pages: int, on_host: bool = False) -> None:
        self._kinds = config.groups
        self.limits = limits = config.limits
        groups = len(self._kinds)
        blocks = range(groups, pages * groups)  # page 0 is for padding
        self._pool = BlockPool(blocks, _HOST_EXPIRED_PAGES * groups if on_host else None)
        self._allocators = [
            allocator_for(kind, self._pool, group) for group, kind in enumerate(self._kinds)
        ]
        slots = config.state_slots(pages)
        self.states = StateManager(slots) if slots else None
        self.block_table = np.zeros(
            (groups, limits.max_batch_size, limits.sequence_pages), np.int32
        )

    @property
    def free_pages(self) -> int:
        return self._pool.num_free // len(self._kinds)

    def admit(self, sequence: Sequence, req_index: int, spare_pages: int) -> bool:
        """Start a sequence from its longest cached prefix, if all its known tokens will fit."""
        if self.states and not self.states.num_free:
            return False
        known = len(sequence.tokens)
        block_hashes = sequence.hash_blocks(sequence.reusable_tokens // PAGE)
        count = shared = _match_prefix(
            self._allocators, block_hashes, sequence.reusable_tokens // PAGE
        )
        if self.states:
            count = _match_prefix([*self._allocators, self.states], block_hashes, shared)
        sequence.blocks = [one.acquire_prefix(block_hashes, count) for one in self._allocators]
        chunk = min(known - count * PAGE, self.limits.max_batch_tokens)
        needed = sum(
            kind.max_blocks(known, chunk) - (count - blocks.count(NULL_BLOCK))
            for kind, blocks in zip(self._kinds, sequence.blocks, strict=True)
        )
        if self._pool.num_free < needed + spare_pages * len(self._kinds):
            self.free(sequence)
            return False
        sequence.req_index = req_index
        sequence.num_cached_blocks = count
        sequence.num_computed_tokens = sequence.num_allocated_tokens = count * PAGE
        self.block_table[:, req_index, :count] = sequence.blocks
        if self.states:
            self.states.admit(sequence, shared)
        return True

    def allocate(self, sequence: Sequence, stop: int) -> bool:
        """Blocks for a step up to position `stop`: all of them, or none if there are too few."""
        missing = [
            max(allocator.table_length(stop, len(sequence.tokens)) - len(blocks), 0)
            for allocator, blocks in zip(self._allocators, sequence.blocks, strict=True)
        ]
        if sum(missing) > self._pool.num_free:
            return False
        for table, blocks, count in zip(self.block_table, sequence.blocks, missing, strict=True):
            new = [self._pool.allocate() for _ in range(count)]
            table[sequence.req_index, len(blocks) : len(blocks) + count] = new
            blocks += new
        sequence.num_allocated_tokens = PAGE * min(map(len, sequence.blocks))
        return True

    def commit(self, sequence: Sequence) -> None:
        """After a step is scheduled: cache its full blocks, and free what no later step reads."""
        full = min(sequence.num_computed_tokens, len(sequence.tokens)) // PAGE
        block_hashes = sequence.hash_blocks(full)
        for group, blocks in enumerate(sequence.blocks):
            for n in range(sequence.num_cached_blocks, full):
                if blocks[n] != NULL_BLOCK:
                    self._pool.cache(blocks[n], (group, block_hashes[n]))
            self._allocators[group].release(blocks, sequence.num_computed_tokens)
        sequence.num_cached_blocks = full
        if self.states:
            self.states.commit(sequence)

    def free(self, sequence: Sequence) -> None:
        """A prefix is no use without its start, so the last blocks are the first to be evicted."""
        in_order = chain.from_iterable(zip_longest(*sequence.blocks, fillvalue=NULL_BLOCK))
        self._pool.free(reversed(list(in_order)))
        sequence.blocks = []
        if self.states:
            self.states.free(sequence)


def _match_prefix(
    caches: Collection[Allocator | StateManager], block_hashes: list[bytes], limit: int
) -> int:
    """The most blocks that every cache can skip. One's miss moves another's window or snapshot."""
    while True:
        count = limit
        for cache in caches:
            count = cache.match_prefix(block_hashes, count)
        if count == limit or len(caches) == 1:
            return count
        limit = count
