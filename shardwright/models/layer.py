"""A decoder layer: a mixer and a feed-forward part, each in a residual sublayer."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol

from shardwright.kernels.operands import Norm
from shardwright.models.attention import Attention
from shardwright.models.delta_net import GatedDeltaNet
from shardwright.models.experts import EXPERT_UP, Experts, ExpertsBesideMlp
from shardwright.models.latent_attention import LatentAttention
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.ops import Forward, LayerContext, T
from shardwright.models.parallel import TPRank
from shardwright.models.sizes import Positive
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module

# A new kind joins one of these as a union. Its tag tells it apart in a manifest.
Mixer = Attention | GatedDeltaNet | LatentAttention
FeedForward = Mlp | Experts | ExpertsBesideMlp


class LayerKind(Protocol):
    """What a mixer or a feed-forward part knows about itself. A mixer also has a `cache`."""

    output_linear: ClassVar[str]
    """The row-parallel one, whose output is the sublayer's."""

    @property
    def input_linears(self) -> tuple[str, ...]:
        """The linear layers that read the pre-norm, by their names in a rank's file."""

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
    output_scale: str | None = None
    """The module whose one value multiplies all of that."""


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
    branch_scale: Positive = 1.0
    """The factor on each sublayer's output, before the residual is added."""
    output_scale: bool = False
    """A stored scalar multiplies the residual stream at the layer's end."""

    @property
    def mlp(self) -> Mlp:
        """For a family whose feed-forward parts are all dense."""
        assert isinstance(self.feed_forward, Mlp)
        return self.feed_forward

    @property
    def attention(self) -> Attention:
        """The mixer, in a family that has no other kind."""
        assert isinstance(self.mixer, Attention)
        return self.mixer

    @property
    def experts(self) -> Experts | None:
        if isinstance(self.feed_forward, ExpertsBesideMlp):
            return self.feed_forward.experts
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None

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
            output_scale="output_scale" if self.output_scale else None,
        )
        return mixer, feed_forward

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        modules = []
        for sublayer in self.sublayers:
            modules.append(self.norm.module(sublayer.pre_norm, hidden))
            modules += sublayer.body.modules(hidden, tp)
            if sublayer.post_norm:
                modules.append(self.norm.module(sublayer.post_norm, hidden))
            if sublayer.output_scale:
                modules.append(Module(sublayer.output_scale, "buffer", (1,)))
        return list(dict.fromkeys(modules))  # a shared norm is listed once

    def smoothable_norms(self) -> dict[str, list[str]]:
        """The norms whose output only linear layers read, each with those layers."""
        readers: dict[str, list[str]] = {}
        if not self.normed_residual:
            for sublayer in self.sublayers:
                readers.setdefault(sublayer.pre_norm, []).extend(sublayer.body.input_linears)
        if isinstance(self.feed_forward, ExpertsBesideMlp):
            readers["expert_norm"] = [EXPERT_UP]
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
        self._branch_scale = layer.branch_scale
        self._output_scale = None
        if spec.output_scale:
            self._output_scale = context.weights.tensors[f"{spec.output_scale}.weight"]
        self._is_partial = not isinstance(spec.body, ExpertsBesideMlp)
        self.body = spec.body.bind(context, self._pre_norm, adds_residual)

    def __call__(self, x: T, stream: T, metadata: Any) -> T:
        """Read `x` and add to `stream`. They are one tensor, except in a parallel layer."""
        residual = self.residual(stream)
        if self._adds_residual:
            return self.body(x, residual, metadata)
        return self.finish(self.body(x, None, metadata), residual)

    def residual(self, stream: T) -> T:
        return self._ops.normalize(stream, self._pre_norm) if self._normed_residual else stream

    def finish(self, output: T, residual: T) -> T:
        """From the body's output on this rank."""
        ops = self._ops
        if self._is_partial:
            output = ops.all_reduce(output)
        if self._branch_scale != 1:
            output = ops.scale(output, self._branch_scale)
        stream = ops.add_norm(output, self._post_norm, residual)
        return stream if self._output_scale is None else ops.scale(stream, self._output_scale)


class Layer(Generic[T]):
    """A layer bound to one rank's weights."""

    def __init__(self, spec: LayerSpec, context: LayerContext[T]) -> None:
        self._parallel_residual = spec.parallel_residual
        # With nothing between a body and the addition, its last matmul adds the residual.
        plain_sum = not (spec.post_norms or spec.output_scale) and spec.branch_scale == 1
        fuses_residual = context.tp.size == 1 and plain_sum
        # The two bodies of a parallel layer can be summed on each rank, for one all-reduce.
        self._reduces_once = spec.parallel_residual and context.tp.size > 1 and plain_sum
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
