"""What the families with experts share: their tensors' names, and the keys of grouped routing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from shardwright.kernels.operands import Routing
from shardwright.models.experts import ExpertCount, Experts
from shardwright.models.families import llama
from shardwright.models.families.keys import activation
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.origins import Layouts, Origin, Rows
from shardwright.models.sizes import Count, Positive, Size

_MATRICES = ("expert_gate", "expert_up", "expert_down")
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def one_by_one(parent: str, names: Sequence[str] = _PROJECTIONS) -> dict[str, Origin]:
    """Each expert is a module under `parent`. `names` are those of its gate, up and down."""
    return {
        matrix: Origin(f"{parent}.{{}}.{name}")
        for matrix, name in zip(_MATRICES, names, strict=True)
    }


def stacked(gate_up: str, down: str, width: int, bare: bool = True) -> dict[str, Origin]:
    """Two tensors hold all experts: [experts, 2 * width, hidden], gate first, and down's."""
    gate, up = (Rows(2 * width, start, (width,), (1,)) for start in (0, width))
    return {
        "expert_gate": Origin(gate_up, gate, bare=bare, stacked=True),
        "expert_up": Origin(gate_up, up, bare=bare, stacked=True),
        "expert_down": Origin(down, bare=bare, stacked=True),
    }


def in_memory(parent: str, width: int) -> dict[str, Origin]:
    """As transformers holds them."""
    return stacked(f"{parent}.gate_up_proj", f"{parent}.down_proj", width)


def any_of(*layouts: dict[str, Origin]) -> dict[str, Layouts]:
    return {matrix: tuple(layout[matrix] for layout in layouts) for matrix in _MATRICES}


def origins(
    layer: LayerSpec, shared: str = "shared_expert", fused_first: bool = False
) -> dict[str, Layouts]:
    """The usual names under `mlp`. With `fused_first`, the experts are published stacked."""
    if layer.experts is None:
        return {}
    parent = "layers.{}.mlp.experts"
    apart, fused = one_by_one(parent), in_memory(parent, layer.experts.width)
    return {
        "router": "layers.{}.mlp.gate",
        "router_correction": Origin("layers.{}.mlp.gate.e_score_correction_bias", bare=True),
        "shared_gate": "layers.{}.mlp.shared_expert_gate",
        **{name: f"layers.{{}}.mlp.{shared}.{name}_proj" for name in ("gate", "up", "down")},
        **(any_of(fused, apart, fused) if fused_first else any_of(apart, fused)),
    }


def softmax_experts(
    keys: llama.CommonKeys,
    count: int,
    top_k: int,
    width: int,
    renormalize: bool = True,
    gated_shared_width: int = 0,
) -> Experts:
    """Renormalizing the top k of a softmax equals a softmax over the top k logits."""
    function, shared = activation("hidden_act", keys.hidden_act), None
    if gated_shared_width:
        shared = Mlp(width=gated_shared_width, activation=function, gated=True)
    return Experts(
        count=count,
        width=width,
        activation=function,
        routing=Routing(top_k=top_k, renormalize=renormalize),
        shared=shared,
        shared_gate=shared is not None,
    )


@dataclass(frozen=True)
class GroupedKeys(llama.CommonKeys):
    """Sigmoid routing within groups, with shared experts, after some dense layers."""

    moe_intermediate_size: Size = 1408
    n_routed_experts: ExpertCount = 128
    n_shared_experts: Annotated[int, Meta(ge=0, le=1024)] = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 1.0
    first_k_dense_replace: int = 1

    def feed_forward(self, layer: int) -> FeedForward:
        if layer < self.first_k_dense_replace:
            return self.mlp()
        function, shared = activation("hidden_act", self.hidden_act), None
        if width := self.n_shared_experts * self.moe_intermediate_size:
            shared = Mlp(width=width, activation=function, gated=True)
        return Experts(
            count=self.n_routed_experts,
            width=self.moe_intermediate_size,
            activation=function,
            routing=Routing(
                top_k=self.num_experts_per_tok,
                scoring="sigmoid",
                renormalize=bool(self.norm_topk_prob),
                groups=self.n_group,
                top_groups=self.topk_group,
                scale=self.routed_scaling_factor,
            ),
            shared=shared,
        )
