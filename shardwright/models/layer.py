"""A decoder layer: a mixer and a feed-forward part, each in a residual sublayer."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol

from shardwright.kernels.operands import Norm
from shardwright.models.attention import Attention
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.ops import Forward, LayerContext, T
from shardwright.models.parallel import TPRank
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module

# A new kind joins one of these as a union. Its tag tells it apart in a manifest.
Mixer = Attention
FeedForward = Mlp


class LayerKind(Protocol):
    """What a mixer or a feed-forward part knows about itself. A mixer also has a `cache`."""

    input_linears: ClassVar[tuple[str, ...]]
    """The linear layers that read the pre-norm, by their names in a rank's file."""
    output_linear: ClassVar[str]
    """The row-parallel one, whose output is the sublayer's."""

    @property
    def max_tp(self) -> int:
        """The most ranks that each get something."""

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        """Its tensors, and this rank's slice of each."""

    def peak_features(self, tp: TPRank) -> int:
        """The activations that it holds at once for each token, beside the residual stream."""

    def smoothing_pairs(self) -> list[SmoothingPair]: ...

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        """Its forward pass on norm(x). It is handed the norm so that kernels can fuse it."""


@dataclass(frozen=True)
class SublayerSpec:
    """residual + post_norm(all_reduce(body(pre_norm(x)))), with the norms by module name."""

    body: LayerKind
    pre_norm: str
    post_norm: str | None


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: Mixer
    feed_forward: FeedForward
    norm: NormSpec
    post_norms: bool = False
    """Each sublayer also normalizes its output."""
    parallel_residual: bool = False
    """Both sublayers read the layer's input."""
    shared_norm: bool = False
    """In a parallel layer, they also read it through the same norm."""
    normed_residual: bool = False
    """The residual is taken after the pre-norm instead of before it."""

    @property
    def sublayers(self) -> tuple[SublayerSpec, SublayerSpec]:
        mixer = SublayerSpec(
            self.mixer,
            pre_norm="attention_norm",
            post_norm="attention_post_norm" if self.post_norms else None,
        )
        feed_forward = SublayerSpec(
            self.feed_forward,
            pre_norm=mixer.pre_norm if self.shared_norm else "mlp_norm",
            post_norm="mlp_post_norm" if self.post_norms else None,
        )
        return mixer, feed_forward

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        modules = []
        for sublayer in self.sublayers:
            modules.append(self.norm.module(sublayer.pre_norm, hidden))
            modules += sublayer.body.modules(hidden, tp)
            if sublayer.post_norm:
                modules.append(self.norm.module(sublayer.post_norm, hidden))
        return list(dict.fromkeys(modules))  # a shared norm is listed once

    def smoothable_norms(self) -> dict[str, list[str]]:
        """The norms whose output only linear layers read, each with those layers."""
        readers: dict[str, list[str]] = {}
        if not self.normed_residual:
            for sublayer in self.sublayers:
                readers.setdefault(sublayer.pre_norm, []).extend(sublayer.body.input_linears)
        return readers


class Sublayer(Generic[T]):
    def __init__(
        self, layer: LayerSpec, spec: SublayerSpec, context: LayerContext[T], adds_residual: bool
    ) -> None:
        """With `adds_residual`, the body's last matmul is given a tensor to add."""
        self.spec, self._ops = spec, context.ops
        self._normed_residual, self._adds_residual = layer.normed_residual, adds_residual
        self._pre_norm = context.weights.norm(spec.pre_norm, layer.norm)
        self._post_norm = None
        if spec.post_norm:
            self._post_norm = context.weights.norm(spec.post_norm, layer.norm)
        self.body = spec.body.bind(context, self._pre_norm, adds_residual)

    def __call__(self, x: T, stream: T, metadata: Any) -> T:
        """Read `x` and add to `stream`. They are one tensor, except in a parallel layer."""
        residual = self.residual(stream)
        if self._adds_residual:
            return self.body(x, residual, metadata)
        return self.finish(self.body(x, None, metadata), residual)

    def residual(self, stream: T) -> T:
        return self._ops.normalize(stream, self._pre_norm) if self._normed_residual else stream

    def finish(self, partial: T, residual: T) -> T:
        return self._ops.add_norm(self._ops.all_reduce(partial), self._post_norm, residual)


class Layer(Generic[T]):
    """A layer bound to one rank's weights."""

    def __init__(self, spec: LayerSpec, context: LayerContext[T]) -> None:
        self._parallel_residual = spec.parallel_residual
        # With nothing between a body and the addition, its last matmul adds the residual.
        fuses_residual = context.tp.size == 1 and not spec.post_norms
        # The two bodies of a parallel layer can be summed on each rank, for one all-reduce.
        self._reduces_once = spec.parallel_residual and context.tp.size > 1 and not spec.post_norms
        mixer, feed_forward = spec.sublayers
        self.mixer = Sublayer(spec, mixer, context, fuses_residual)
        self.feed_forward = Sublayer(
            spec, feed_forward, context, fuses_residual or self._reduces_once
        )

    def __call__(self, hidden: T, metadata: Any) -> T:
        if self._reduces_once:
            partial = self.mixer.body(hidden, None, metadata)
            partial = self.feed_forward.body(hidden, partial, metadata)
            return self.mixer.finish(partial, self.mixer.residual(hidden))
        mixed = self.mixer(hidden, hidden, metadata)
        return self.feed_forward(hidden if self._parallel_residual else mixed, mixed, metadata)
