"""Multi-head latent attention (DeepSeek-AI, 2024): one latent gives every key and value."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from shardwright.kernels.operands import Norm
from shardwright.models.caches import LatentCacheSpec
from shardwright.models.mixer_ops import PagedLatentAttention
from shardwright.models.norms import NormSpec
from shardwright.models.ops import DenseBlock, Forward, LayerContext, T
from shardwright.models.parallel import TPRank, features_of
from shardwright.models.rope import Rope
from shardwright.models.sizes import Count, Positive, Size
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module

LatentDim = Annotated[int, Meta(ge=1, le=512)]
"""A GPU kernel takes a whole latent at a time."""


class LatentAttention(Struct, frozen=True, kw_only=True, tag="latent_attention"):
    """Every rank computes and caches the whole latent. Ranks divide the heads that read it."""

    input_linears: ClassVar[tuple[str, ...]] = ("q_a", "kv_a")
    output_linear: ClassVar = "out"
    alibi: ClassVar[None] = None

    heads: Count
    q_rank: Size | None
    """With None, `q_a` gives the queries itself, and there is no `q_b`."""
    kv_rank: LatentDim
    nope_dim: Size
    """The features of a head's query and key that rope leaves alone. `rope.dim` more follow."""
    value_dim: Size
    rope: Rope
    interleaved_rope: bool
    """Rope pairs adjacent features, not the two halves."""
    scale: Positive
    inner_norm: NormSpec
    bias: bool = False

    @property
    def max_tp(self) -> int:
        return self.heads

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        heads = tp.share(self.heads)
        q_dim, kv_dim = self.nope_dim + self.rope.dim, self.nope_dim + self.value_dim
        q_width, q_rows = self.heads * q_dim, features_of(heads, q_dim)
        if self.q_rank is None:
            queries = [Module("q_a", "linear", (q_width, hidden), rows=q_rows)]
        else:
            queries = [
                Module("q_a", "linear", (self.q_rank, hidden), self.bias),
                self.inner_norm.module("q_a_norm", self.q_rank),
                Module("q_b", "linear", (q_width, self.q_rank), rows=q_rows),
            ]
        kv_shape, out_shape = (
            (self.heads * kv_dim, self.kv_rank),
            (hidden, self.heads * self.value_dim),
        )
        return [
            *queries,
            Module("kv_a", "linear", (self.kv_rank + self.rope.dim, hidden), self.bias),
            self.inner_norm.module("kv_a_norm", self.kv_rank),
            # It is applied head by head and transposed, in float, so it is not quantized.
            Module("kv_b", "parameter", kv_shape, rows=features_of(heads, kv_dim)),
            Module(
                "out", "linear", out_shape, self.bias, columns=features_of(heads, self.value_dim)
            ),
        ]

    def cache(self, tp: TPRank) -> LatentCacheSpec:
        return LatentCacheSpec(self.kv_rank, self.rope.dim)

    def peak_features(self, tp: TPRank) -> int:
        """The latent, and for each head its query and its output, as they are and as latents."""
        head = self.nope_dim + 2 * self.rope.dim + 2 * self.kv_rank + 2 * self.value_dim
        return self.kv_rank + self.rope.dim + len(tp.share(self.heads)) * head

    def smoothing_pairs(self) -> list[SmoothingPair]:
        return []

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        weights, ops = context.weights, context.ops
        linears = {"q_a": weights.linear("q_a", norm)}
        if self.q_rank is not None:
            linears["q_b"] = weights.linear("q_b", weights.norm("q_a_norm", self.inner_norm))
        q = ops.dense(DenseBlock("q", linears))
        kv = ops.dense(DenseBlock("kv", {"kv_a": weights.linear("kv_a", norm)}))
        attend = ops.mixer(
            PagedLatentAttention(
                layer=context.layer,
                heads=len(context.tp.share(self.heads)),
                cache=self.cache(context.tp),
                nope_dim=self.nope_dim,
                scale=self.scale,
                rope=self.rope,
                interleaved_rope=self.interleaved_rope,
                kv_norm=weights.norm("kv_a_norm", self.inner_norm),
                kv_b=weights.tensors["kv_b.weight"],
            )
        )
        out = ops.dense(DenseBlock("out", {"out": weights.linear("out")}, adds_residual))

        def forward(x: T, residual: T | None, metadata: Any) -> T:
            return out(attend(q(x, None), kv(x, None), metadata), residual)

        return forward
