"""Softmax attention with grouped KV heads: multi-head, grouped-query and multi-query."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from shardwright.kernels.operands import Norm
from shardwright.models.caches import KVCacheSpec
from shardwright.models.mixer_ops import Alibi, PagedAttention
from shardwright.models.norms import NormSpec
from shardwright.models.ops import DenseBlock, Forward, LayerContext, T
from shardwright.models.parallel import TPRank, features_of, split_evenly
from shardwright.models.rope import Rope
from shardwright.models.sizes import Count, Positive
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module
from shardwright.system.errors import ShardwrightError

_MAX_HEAD_DIM = 1 << 14


def grouped_heads(heads: int, shared_heads: int, tp: TPRank) -> tuple[range, range]:
    """A rank's heads, and the heads that groups of them share. Each sits with its shared head."""
    group = heads // shared_heads
    if tp.size <= shared_heads:
        shared = tp.share(shared_heads)
        return features_of(shared, group), shared
    # With more ranks than shared heads, several ranks repeat one and divide its group.
    sharing = split_evenly(range(tp.size), shared_heads)
    index, ranks = next((n, ranks) for n, ranks in enumerate(sharing) if tp.rank in ranks)
    shared = range(index, index + 1)
    return split_evenly(features_of(shared, group), len(ranks))[ranks.index(tp.rank)], shared


class Attention(Struct, frozen=True, kw_only=True, tag="attention"):
    input_linears: ClassVar[tuple[str, ...]] = ("qkv",)
    output_linear: ClassVar = "out"

    heads: Count
    kv_heads: Count
    head_dim: int
    scale: float | None = None
    """The factor on q.k. None is 1 / sqrt(head_dim)."""
    softcap: Positive | None = None
    window: Annotated[int, Meta(ge=0)] = 0
    """The sliding window, or 0 for the whole sequence."""
    rope: Rope | None = None
    alibi: Literal["plain", "scaled_bfloat16"] | None = None
    """`scaled_bfloat16` rounds the biases to bfloat16, and scales them like q.k."""
    qk_norm: NormSpec | None = None
    """Applied to each head of q and k, before rope."""
    v_norm: bool = False
    """Each head of v goes through `qk_norm` too, but with no weight."""
    v_from_k: bool = False
    """There is no v projection. The values are k as it is before its norm and rope."""
    sinks: bool = False
    """Each head's softmax has one more logit, which is learned and has no value."""
    output_gate: bool = False
    """The output is multiplied by the sigmoid of a second projection as wide as q."""
    qkv_bias: bool = False
    out_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or not 1 <= self.head_dim <= _MAX_HEAD_DIM:
            raise ShardwrightError(
                f"The model's config is not valid: it has {self.heads} heads of size "
                f"{self.head_dim}, and {self.kv_heads} KV heads."
            )
        if self.rope and not 0 <= self.rope.dim <= self.head_dim:
            raise ShardwrightError("The model's config is not valid: rope is wider than a head.")

    @property
    def max_tp(self) -> int:
        return self.heads

    def rank_heads(self, tp: TPRank) -> tuple[range, range]:
        """A rank's query heads and KV heads."""
        return grouped_heads(self.heads, self.kv_heads, tp)

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        heads, kv_heads = self.rank_heads(tp)
        q, kv = features_of(heads, self.head_dim), features_of(kv_heads, self.head_dim)
        inputs = {"q_gate": (q_width, q)} if self.output_gate else {}
        inputs |= {"q": (q_width, q), "k": (kv_width, kv)}
        if not self.v_from_k:
            inputs["v"] = (kv_width, kv)
        modules = [
            Module(name, "linear", (width, hidden), self.qkv_bias, rows=rows, fused="qkv")
            for name, (width, rows) in inputs.items()
        ]
        modules.append(Module("out", "linear", (hidden, q_width), self.out_bias, columns=q))
        if self.sinks:
            modules.append(Module("sinks", "parameter", (self.heads,), rows=heads, float32=True))
        if self.qk_norm:
            modules += [self.qk_norm.module(name, self.head_dim) for name in ("q_norm", "k_norm")]
        return modules

    def cache(self, tp: TPRank) -> KVCacheSpec:
        _, kv_heads = self.rank_heads(tp)
        return KVCacheSpec(len(kv_heads), self.head_dim, self.window)

    def peak_features(self, tp: TPRank) -> int:
        """The fused q, k and v with any gate, the rotated q, and the output."""
        heads, kv_heads = self.rank_heads(tp)
        return ((4 if self.output_gate else 3) * len(heads) + 2 * len(kv_heads)) * self.head_dim

    def smoothing_pairs(self) -> list[SmoothingPair]:
        if self.v_norm or self.v_from_k:
            return []
        values = self.kv_heads * self.head_dim
        return [SmoothingPair("qkv", "out", channels=values, groups=self.kv_heads)]

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        weights, ops = context.weights, context.ops
        qkv = ops.dense(DenseBlock("qkv", {"qkv": weights.linear("qkv", norm)}))
        attend = ops.mixer(self._paged_attention(context))
        out = ops.dense(DenseBlock("out", {"out": weights.linear("out")}, adds_residual))

        def forward(x: T, residual: T | None, metadata: Any) -> T:
            return out(attend(qkv(x, None), metadata), residual)

        return forward

    def _paged_attention(self, context: LayerContext[T]) -> PagedAttention[T]:
        heads, _ = self.rank_heads(context.tp)
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        alibi = q_norm = k_norm = None
        if self.alibi == "plain":
            alibi = Alibi(self.heads, heads)
        elif self.alibi == "scaled_bfloat16":
            alibi = Alibi(self.heads, heads, scale, product_dtype="bfloat16")
        if self.qk_norm:
            q_norm = context.weights.norm("q_norm", self.qk_norm)
            k_norm = context.weights.norm("k_norm", self.qk_norm)
        return PagedAttention(
            layer=context.layer,
            heads=len(heads),
            cache=self.cache(context.tp),
            scale=scale,
            softcap=self.softcap,
            rope=self.rope,
            alibi=alibi,
            q_norm=q_norm,
            k_norm=k_norm,
            v_norm_eps=self.qk_norm.eps if self.qk_norm and self.v_norm else None,
            v_from_k=self.v_from_k,
            sinks=context.weights.tensors["sinks.weight"] if self.sinks else None,
            output_gate=self.output_gate,
        )
