"""What a mixer asks to have computed between its linear layers, on one rank."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeAlias, TypeVar

from shardwright.kernels.operands import Norm
from shardwright.models.caches import KVCacheSpec, LatentCacheSpec, StateSpec
from shardwright.models.rope import Rope

T = TypeVar("T")


@dataclass(frozen=True)
class Alibi:
    """Attention with linear biases (Press et al., 2021)."""

    total_heads: int
    """The slopes depend on the heads of all ranks together."""
    heads: range
    """This rank's."""
    scale: float = 1.0
    product_dtype: Literal["float32", "bfloat16"] = "float32"
    """What slope * position was computed in when the model was trained."""


@dataclass(frozen=True)
class PagedAttention(Generic[T]):
    """One layer's attention on one rank: from fused [tokens, q + k + v] to [tokens, q]."""

    layer: int
    heads: int
    cache: KVCacheSpec
    scale: float
    softcap: float | None = None
    """Scores become softcap * tanh(score / softcap), before the mask."""
    rope: Rope | None = None
    alibi: Alibi | None = None
    q_norm: Norm[T] | None = None
    k_norm: Norm[T] | None = None
    v_norm_eps: float | None = None
    v_from_k: bool = False
    """The input has no v."""
    sinks: T | None = None
    output_gate: bool = False
    """The input begins with a gate as wide as q."""


@dataclass(frozen=True, kw_only=True)
class PagedLatentAttention(Generic[T]):
    """From [tokens, heads * (nope + rope)] and [tokens, latent + rope] to [tokens, heads * v]."""

    layer: int
    heads: int
    cache: LatentCacheSpec
    nope_dim: int
    scale: float
    rope: Rope
    interleaved_rope: bool
    kv_norm: Norm[T]
    kv_b: T
    """From the latent to each head's key, less its rope part, and then its value."""


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(Generic[T]):
    """From [tokens, q + k + v + z] and [tokens, b + a] to [tokens, v]."""

    layer: int
    cache: StateSpec
    key_heads: int
    conv: T
    a_log: T
    dt_bias: T
    out_norm: Norm[T]


MixerOp: TypeAlias = PagedAttention[T] | PagedLatentAttention[T] | GatedDeltaRule[T]
"""runtime/mixers.py finds the kernel for each."""
