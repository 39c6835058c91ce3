"""The dense feed-forward part: down(activation(up(x))), or gated as in SwiGLU and GeGLU."""

from typing import ClassVar

from msgspec import Struct

from shardwright.kernels.operands import Activation, Norm
from shardwright.models.ops import DenseBlock, Forward, LayerContext, T
from shardwright.models.parallel import TPRank, features_of
from shardwright.models.sizes import Size
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module

# Ranks are cut at a multiple of the first of these that fits, which keeps quantization groups
# whole and rows aligned.
ALIGNMENTS = (128, 64, 32, 16, 8, 4, 2, 1)


def aligned_share(width: int, tp: TPRank) -> range:
    unit = next(n for n in ALIGNMENTS if width % n == 0 and width >= n * tp.size)
    return features_of(tp.share(width // unit), unit)


class Mlp(Struct, frozen=True, kw_only=True, tag="mlp"):
    input_linears: ClassVar[tuple[str, ...]] = ("up",)
    output_linear: ClassVar = "down"

    width: Size
    activation: Activation
    gated: bool
    bias: bool = False

    @property
    def max_tp(self) -> int:
        return self.width

    def rank_features(self, tp: TPRank) -> range:
        return aligned_share(self.width, tp)

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        own = self.rank_features(tp)
        inputs = [
            Module(name, "linear", (self.width, hidden), self.bias, rows=own, fused="up")
            for name in (("gate", "up") if self.gated else ("up",))
        ]
        return [*inputs, Module("down", "linear", (hidden, self.width), self.bias, columns=own)]

    def peak_features(self, tp: TPRank) -> int:
        """The product of `up`, and what the activation makes of it."""
        return (3 if self.gated else 2) * len(self.rank_features(tp))

    def smoothing_pairs(self) -> list[SmoothingPair]:
        """Only a gated MLP has a path that bypasses the activation."""
        return [SmoothingPair("up", "down", channels=self.width)] if self.gated else []

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        linears = {
            "up": context.weights.linear("up", norm, self.activation, self.gated),
            "down": context.weights.linear("down"),
        }
        block = context.ops.dense(DenseBlock("mlp", linears, adds_residual))
        return lambda x, residual, metadata: block(x, residual)
