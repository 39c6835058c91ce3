"""Gated DeltaNet (Yang et al., 2024): linear attention, whose past is a state of fixed size."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from shardwright.kernels.operands import DELTA_CHUNK, Norm
from shardwright.models.attention import grouped_heads
from shardwright.models.caches import StateSpec
from shardwright.models.mixer_ops import GatedDeltaRule
from shardwright.models.norms import NormSpec
from shardwright.models.ops import DenseBlock, Forward, LayerContext, T
from shardwright.models.parallel import TPRank, features_of
from shardwright.models.sizes import Count
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module
from shardwright.system.errors import ShardwrightError

HeadDim = Annotated[int, Meta(ge=1, le=256)]
"""A GPU kernel holds a head's whole state in registers."""
Taps = Annotated[int, Meta(ge=1, le=16)]


class GatedDeltaNet(Struct, frozen=True, kw_only=True, tag="gated_delta_net"):
    input_linears: ClassVar[tuple[str, ...]] = ("qkvz", "ba")
    output_linear: ClassVar = "out"
    rope: ClassVar[None] = None
    alibi: ClassVar[None] = None

    key_heads: Count
    """Of q and k. Each serves a group of value heads."""
    value_heads: Count
    key_dim: HeadDim
    value_dim: HeadDim
    conv_taps: Taps
    out_norm: NormSpec

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ShardwrightError(
                f"The model's config is not valid: its linear attention has {self.value_heads} "
                f"value heads for {self.key_heads} key heads."
            )

    @property
    def max_tp(self) -> int:
        return self.value_heads

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        heads, key_heads = grouped_heads(self.value_heads, self.key_heads, tp)
        keys = self.key_heads * self.key_dim, features_of(key_heads, self.key_dim)
        value_width = self.value_heads * self.value_dim
        value_rows = features_of(heads, self.value_dim)
        convolved = {"q": keys, "k": keys, "v": (value_width, value_rows)}
        modules = [
            Module(name, "linear", (width, hidden), rows=rows, fused="qkvz")
            for name, (width, rows) in (convolved | {"z": convolved["v"]}).items()
        ]
        # b and a set each update's strength and the decay, so their errors would add up in a state.
        modules += [
            Module(name, "parameter", (self.value_heads, hidden), rows=heads, fused="ba")
            for name in ("b", "a")
        ]
        modules += [
            Module(f"conv_{name}", "parameter", (width, self.conv_taps), rows=rows, fused="conv")
            for name, (width, rows) in convolved.items()
        ]
        modules += [
            Module(name, "parameter", (self.value_heads,), rows=heads, float32=True)
            for name in ("a_log", "dt_bias")
        ]
        return [
            *modules,
            self.out_norm.module("out_norm", self.value_dim),
            Module("out", "linear", (hidden, value_width), columns=value_rows),
        ]

    def cache(self, tp: TPRank) -> StateSpec:
        heads, key_heads = grouped_heads(self.value_heads, self.key_heads, tp)
        channels = 2 * len(key_heads) * self.key_dim + len(heads) * self.value_dim
        return StateSpec((len(heads), self.key_dim, self.value_dim), (self.conv_taps, channels))

    def peak_features(self, tp: TPRank) -> int:
        """q, k and v around the convolution, and each head's z, output and chunked form."""
        state = self.cache(tp)
        heads, channels = state.matrices[0], state.conv_inputs[1]
        return 2 * channels + heads * (2 * self.value_dim + self.key_dim + DELTA_CHUNK + 4)

    def smoothing_pairs(self) -> list[SmoothingPair]:
        return []

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        weights, ops = context.weights, context.ops
        qkvz = ops.dense(DenseBlock("qkvz", {"qkvz": weights.linear("qkvz", norm)}))
        ba = ops.dense(DenseBlock("ba", {"ba": weights.linear("ba", norm)}))
        mix = ops.mixer(
            GatedDeltaRule(
                layer=context.layer,
                cache=self.cache(context.tp),
                key_heads=len(grouped_heads(self.value_heads, self.key_heads, context.tp)[1]),
                conv=weights.tensors["conv.weight"],
                a_log=weights.tensors["a_log.weight"],
                dt_bias=weights.tensors["dt_bias.weight"],
                out_norm=weights.norm("out_norm", self.out_norm),
            )
        )
        out = ops.dense(DenseBlock("out", {"out": weights.linear("out")}, adds_residual))

        def forward(x: T, residual: T | None, metadata: Any) -> T:
            return out(mix(qkvz(x, None), ba(x, None), metadata), residual)

        return forward
