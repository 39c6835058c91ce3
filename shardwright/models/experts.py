"""A mixture of experts (MoE): a router sends each token to a few of many gated MLPs."""

import math
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from shardwright.kernels.operands import Activation, ClampedSwiglu, Norm, RoutedExperts, Routing
from shardwright.models.mlp import ALIGNMENTS, Mlp, aligned_share
from shardwright.models.norms import NormSpec
from shardwright.models.ops import Forward, LayerContext, T
from shardwright.models.parallel import TPRank
from shardwright.models.sizes import Size
from shardwright.models.smoothing import SmoothingPair
from shardwright.models.tensors import Module
from shardwright.system.errors import ShardwrightError

ROUTER, EXPERT_UP, EXPERT_DOWN = "router", "expert_up", "expert_down"

ExpertCount = Annotated[int, Meta(ge=1, le=4096)]


class Experts(Struct, frozen=True, kw_only=True, tag="experts"):
    output_linear: ClassVar = EXPERT_DOWN

    count: ExpertCount
    width: Size
    """Of one expert."""
    activation: Activation
    routing: Routing
    bias: bool = False
    """The router and both of an expert's layers have biases."""
    clamp: ClampedSwiglu | None = None
    """It replaces the activation."""
    shared: Mlp | None = None
    """An expert that every token goes through."""
    shared_gate: bool = False
    """The shared expert's output is multiplied by the sigmoid of one more router logit."""

    def __post_init__(self) -> None:
        routing = self.routing
        if not 1 <= routing.top_groups <= routing.groups <= max(self.count // 2, 1):
            self._refuse(f"{routing.top_groups} of {routing.groups} groups")
        if self.count % routing.groups:
            self._refuse(f"{routing.groups} equal groups")
        if not 1 <= routing.top_k <= self.count // routing.groups * routing.top_groups:
            self._refuse(f"{routing.top_k} for each token")

    def _refuse(self, choice: str) -> None:
        raise ShardwrightError(
            f"The model's config is not valid: its {self.count} experts cannot give {choice}."
        )

    @property
    def input_linears(self) -> tuple[str, ...]:
        return (EXPERT_UP, ROUTER, *(self.shared.input_linears if self.shared else ()))

    @property
    def max_tp(self) -> int:
        routed = max(self.count, self.width)
        return min(routed, self.shared.max_tp) if self.shared else routed

    def rank_share(self, tp: TPRank) -> tuple[range, range]:
        """A rank's experts, and its features of each.

        Cutting every expert by width gives all ranks the same work for any token. Where that would
        cut a quantization group, ranks take whole experts instead, unless that is less even.
        """
        whole = tp.share(self.count), range(self.width)
        if tp.size > self.width:
            return whole
        by_width = range(self.count), aligned_share(self.width, tp)
        if tp.size > self.count or self.width % (ALIGNMENTS[0] * tp.size) == 0:
            return by_width
        most_by_width = self.count * len(aligned_share(self.width, TPRank(0, tp.size)))
        return whole if math.ceil(self.count / tp.size) * self.width <= most_by_width else by_width

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        experts, features = self.rank_share(tp)

        def router(name: str, rows: int) -> Module:
            shape = (rows, hidden)
            return Module(name, "parameter", shape, self.bias, fused=ROUTER, float32=True)

        def expert_input(name: str) -> Module:
            return Module(
                name,
                "linear",
                (self.width, hidden),
                self.bias,
                rows=features,
                fused=EXPERT_UP,
                experts=self.count,
                own_experts=experts,
            )

        down = Module(
            EXPERT_DOWN,
            "linear",
            (hidden, self.width),
            self.bias,
            columns=features if len(features) < self.width else None,
            experts=self.count,
            own_experts=experts,
        )
        modules = [router(ROUTER, self.count)]
        if self.shared_gate:
            modules.append(router("shared_gate", 1))
        if self.routing.scoring == "sigmoid":
            modules.append(Module("router_correction", "buffer", (self.count,), float32=True))
        if self.shared:
            modules += self.shared.modules(hidden, tp)
        return [*modules, expert_input("expert_gate"), expert_input(EXPERT_UP), down]

    def peak_features(self, tp: TPRank) -> int:
        """Of the shared expert. The others' memory depends on their kernels."""
        return self.shared.peak_features(tp) if self.shared else 0

    def smoothing_pairs(self) -> list[SmoothingPair]:
        return self.shared.smoothing_pairs() if self.shared else []

    @property
    def expert_smoothing_pair(self) -> SmoothingPair | None:
        """Within one expert. A clamp is not linear, and the experts' biases stay as stored."""
        if self.clamp or self.bias:
            return None
        return SmoothingPair(EXPERT_UP, EXPERT_DOWN, channels=self.width)

    def bind(
        self,
        context: LayerContext[T],
        norm: Norm[T],
        adds_residual: bool,
        router_norm: Norm[T] | None = None,
    ) -> Forward[T]:
        weights = context.weights
        shared = self.shared.bind(context, norm, adds_residual=False) if self.shared else None
        routed = context.ops.experts(
            RoutedExperts(
                routing=self.routing,
                count=self.count,
                own=self.rank_share(context.tp)[0],
                router=weights.linear(ROUTER, router_norm or norm),
                up=weights.linear(EXPERT_UP, norm, self.activation, gated=True),
                down=weights.linear(EXPERT_DOWN),
                correction=weights.tensors.get("router_correction.weight"),
                expert_scale=weights.tensors.get("expert_scale.weight"),
                clamp=self.clamp,
                shared_gate=self.shared_gate,
            )
        )
        return lambda x, residual, metadata: routed(
            x, shared(x, None, metadata) if shared else None, residual
        )


class ExpertsBesideMlp(Struct, frozen=True, kw_only=True, tag="experts_beside_mlp"):
    """norm(mlp(x)) + norm(experts(x)). The router and the experts have input norms of their own.

    The norms need whole sums, so it does its own all-reduces.
    """

    input_linears: ClassVar = Mlp.input_linears
    output_linear: ClassVar = EXPERT_DOWN

    mlp: Mlp
    experts: Experts
    norm: NormSpec

    @property
    def max_tp(self) -> int:
        return min(self.mlp.max_tp, self.experts.max_tp)

    def modules(self, hidden: int, tp: TPRank) -> list[Module]:
        norms = ("dense_post_norm", "router_norm", "expert_norm", "expert_post_norm")
        return [
            *self.mlp.modules(hidden, tp),
            *self.experts.modules(hidden, tp),
            Module("expert_scale", "parameter", (self.experts.count,), float32=True),
            *(self.norm.module(name, hidden) for name in norms),
        ]

    def peak_features(self, tp: TPRank) -> int:
        return self.mlp.peak_features(tp)

    def smoothing_pairs(self) -> list[SmoothingPair]:
        return self.mlp.smoothing_pairs()

    def bind(self, context: LayerContext[T], norm: Norm[T], adds_residual: bool) -> Forward[T]:
        assert not adds_residual

        def own_norm(name: str) -> Norm[T]:
            return context.weights.norm(name, self.norm)

        ops, mlp = context.ops, self.mlp.bind(context, norm, adds_residual=False)
        experts = self.experts.bind(
            context,
            own_norm("expert_norm"),
            adds_residual=False,
            router_norm=own_norm("router_norm"),
        )
        after_mlp, after_experts = own_norm("dense_post_norm"), own_norm("expert_post_norm")

        def forward(x: T, residual: T | None, metadata: object) -> T:
            dense = ops.normalize(ops.all_reduce(mlp(x, None, metadata)), after_mlp)
            return ops.add_norm(ops.all_reduce(experts(x, None, metadata)), after_experts, dense)

        return forward
