"""IBM's Granite 3, dense or with experts: Llama with four constant factors."""

from dataclasses import dataclass, replace

from shardwright.models.experts import ExpertCount
from shardwright.models.families import llama, moe
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Positive
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Factors:
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    """It replaces 1 / sqrt(head_dim)."""
    logits_scaling: Positive = 1.0
    """The logits are divided by it."""


@dataclass(frozen=True)
class _DenseKeys(_Factors, llama.Keys):
    pass


@dataclass(frozen=True)
class _MoeKeys(_Factors, llama.CommonKeys):
    attention_bias: bool = False
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Count = 2

    def feed_forward(self, layer: int) -> FeedForward:
        return moe.softmax_experts(
            self, self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        )


class Granite(Family):
    title = "Granite"
    model_types = ("granite",)
    keys = _DenseKeys

    def spec(self, config: Config) -> ModelSpec:
        return _model(config, read_config(config, _DenseKeys))

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return llama.NAMES


class GraniteMoe(Family):
    title = "Granite MoE"
    model_types = ("granitemoe",)
    keys = _MoeKeys
    loads_separate_experts = False

    def spec(self, config: Config) -> ModelSpec:
        return _model(config, read_config(config, _MoeKeys))

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        assert layer.experts
        block, width = "layers.{}.block_sparse_moe", layer.experts.width
        layouts = moe.any_of(
            moe.stacked(f"{block}.input_linear", f"{block}.output_linear", width, bare=False),
            moe.one_by_one(f"{block}.experts"),
            moe.in_memory(f"{block}.experts", width),
        )
        return {**llama.NAMES, "router": (f"{block}.router.layer", f"{block}.router"), **layouts}


def _model(config: Config, keys: _DenseKeys | _MoeKeys) -> ModelSpec:
    bias = keys.attention_bias
    spec = keys.model(
        config, keys.rope(config), scale=keys.attention_multiplier, qkv_bias=bias, out_bias=bias
    )
    return replace(
        spec,
        embedding_scale=keys.embedding_multiplier,
        layers=tuple(replace(one, branch_scale=keys.residual_multiplier) for one in spec.layers),
        logit_divisor=keys.logits_scaling,
    )
