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

TokenShape = tuple[int, int, int]
"""Of what a layer stores for one token: planes (keys and values), heads and width."""


@dataclass(frozen=True)
class KVCacheSpec:
    """One layer's keys and values on one rank."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """The most tokens that a query sees, itself included. 0 is the whole sequence."""

    @property
    def shape(self) -> TokenShape:
        return 2, self.kv_heads, self.head_dim

    @property
    def scales_shape(self) -> TokenShape:
        """An 8-bit cache scales each key and each value."""
        return 2, self.kv_heads, 1

    @property
    def values(self) -> int:
        """For each token."""
        return math.prod(self.shape)

    def kind(self, max_seq_len: int) -> CacheKind:
        return SlidingWindow(self.window) if 0 < self.window < max_seq_len else FullAttention()


@dataclass(frozen=True)
class LatentCacheSpec:
    """One layer's latents, each followed by the rope key that all heads share."""

    kv_rank: int
    rope_dim: int

    @property
    def shape(self) -> TokenShape:
        return 1, 1, self.values

    @property
    def scales_shape(self) -> TokenShape:
        """An 8-bit cache scales the latent and the rope key apart."""
        return 2, 1, 1

    @property
    def values(self) -> int:
        """For each token."""
        return self.kv_rank + self.rope_dim

    def kind(self, max_seq_len: int) -> CacheKind:
        return FullAttention()


PagedCacheSpec = KVCacheSpec | LatentCacheSpec


@dataclass(frozen=True)
class StateSpec:
    """One layer's recurrent state for one request on one rank. It is float32 in every model."""

    matrices: tuple[int, int, int]
    """Heads, key_dim and value_dim."""
    conv_inputs: tuple[int, int]
    """Taps and channels."""

    @property
    def values(self) -> int:
        """For each request."""
        return math.prod(self.matrices) + math.prod(self.conv_inputs)
