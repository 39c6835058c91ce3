"""The KV cache's blocks, with reference counts and the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable

NULL_BLOCK = 0
"""Never allocated. It marks a freed place in a block table, and CUDA graph padding writes to it."""

BlockKey = tuple[int, bytes]
"""A cache group, and the hash of a block's tokens and of all that precede them."""


class BlockPool:
    """A freed block stays in the prefix cache until it is allocated again."""

    def __init__(self, blocks: range, max_expired: int | None = None) -> None:
        """Past `max_expired`, blocks that left a sliding window are reused before empty ones."""
        self._max_expired = len(blocks) if max_expired is None else max_expired
        self._expired: OrderedDict[int, None] = OrderedDict()  # they are evictable too
        self._empty = list(reversed(blocks))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_count = [0] * blocks.stop
        self._cached: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if len(self._expired) > self._max_expired:
            block = self._evict(next(iter(self._expired)))
        elif self._empty:
            block = self._empty.pop()
        else:
            block = self._evict(next(iter(self._evictable)))
        self._ref_count[block] = 1
        return block

    def cache(self, block: int, key: BlockKey) -> None:
        """Offer a full block to later sequences that begin with the same tokens."""
        if self._cached.setdefault(key, block) == block:
            self._keys[block] = key

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._cached

    def acquire(self, key: BlockKey) -> int:
        """Take a reference to a cached block."""
        block = self._cached[key]
        self._evictable.pop(block, None)
        self._expired.pop(block, None)
        self._ref_count[block] += 1
        return block

    def free(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each. They are evicted in this order."""
        for block in blocks:
            if block == NULL_BLOCK:
                continue
            self._ref_count[block] -= 1
            if self._ref_count[block] == 0 and block in self._keys:
                self._evictable[block] = None
            elif self._ref_count[block] == 0:
                self._empty.append(block)

    def expire(self, blocks: list[int]) -> None:
        """Free blocks that have left a running sequence's window."""
        self.free(blocks)
        self._expired.update((block, None) for block in blocks if block in self._evictable)

    def _evict(self, block: int) -> int:
        del self._evictable[block]
        self._expired.pop(block, None)
        del self._cached[self._keys.pop(block)]
        return block
