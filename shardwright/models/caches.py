"""What a layer keeps for each request between steps."""

import math
from dataclasses import dataclass

from shardwright.kernels.operands import PAGE


@dataclass(frozen=True)
class FullAttention:
    """A layer that keeps every token of a sequence."""

    def max_blocks(self, length: int, chunk: int) -> int:
        """The most blocks that a sequence of `length` tokens holds, at `chunk` tokens a step."""
        return math.ceil(length / PAGE)


@dataclass(frozen=True)
class SlidingWindow:
    """A layer that keeps only the tokens that a later query can see."""

    window: int

    def max_blocks(self, length: int, chunk: int) -> int:
        # The window and the chunk need not start on a block's edge, which takes one more.
        held = math.ceil((self.window - 1) / PAGE) + math.ceil(chunk / PAGE) + 1
        return min(held, math.ceil(length / PAGE))


CacheKind = FullAttention | SlidingWindow
"""How long a layer needs what it stores. Each kind has an allocator in runtime/allocators.py."""


@dataclass(frozen=True)
class KVCacheSpec:
    """One layer's keys and values on one rank."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """The most tokens that a query sees, itself included. 0 is the whole sequence."""

    @property
    def vectors(self) -> int:
        """For each token: a key and a value for each KV head. An 8-bit cache scales each."""
        return 2 * self.kv_heads

    @property
    def values(self) -> int:
        """For each token."""
        return self.vectors * self.head_dim

    def kind(self, max_seq_len: int) -> CacheKind:
        return SlidingWindow(self.window) if 0 < self.window < max_seq_len else FullAttention()
