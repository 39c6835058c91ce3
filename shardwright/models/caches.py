"""What a layer keeps for each request between steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KVCacheSpec:
    """One layer's keys and values on one rank. Layers with equal specs can share an allocator."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """The most tokens that a query sees, itself included. 0 is the whole sequence."""
