"""Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and experts."""

from dataclasses import dataclass, replace
from typing import ClassVar

from shardwright.models.attention import Attention
from shardwright.models.delta_net import GatedDeltaNet, HeadDim, Taps
from shardwright.models.experts import ExpertCount
from shardwright.models.families import llama, moe, qwen_moe, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, activation, read_config, unsupported
from shardwright.models.layer import LayerSpec
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Layouts, Origin, Origins, fused
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError

LINEAR_ATTENTION = "layers.{}.linear_attn"
_FULL, _LINEAR = "full_attention", "linear_attention"


@dataclass(frozen=True)
class HybridKeys(llama.CommonKeys):
    """What Qwen3-Next and Qwen3.5 share."""

    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    attention_bias: bool = False
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: HeadDim = 128
    linear_value_head_dim: HeadDim = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    layer_types: list[str] | None = None
    full_attention_interval: Count = 4
    # vLLM reads these two, and transformers takes their defaults for granted.
    attn_output_gate: bool = True
    output_gate_type: str = "swish"

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps, unit_offset=True)

    def hybrid_model(self, config: Config) -> ModelSpec:
        if not self.attn_output_gate:
            raise unsupported("attn_output_gate", False)
        if self.output_gate_type not in ("swish", "silu"):
            raise unsupported("output_gate_type", self.output_gate_type)
        if activation("hidden_act", self.hidden_act) != "silu":  # it also follows the convolution
            raise unsupported("hidden_act", self.hidden_act)
        parameters = rope_config.rope_parameters(config)
        rope = rope_config.read_rope(
            parameters, self.head_size, self.max_position_embeddings, partial=True
        )
        bias = self.attention_bias
        spec = self.model(
            config, rope, qk_norm=self.norm, output_gate=True, qkv_bias=bias, out_bias=bias
        )
        layers = (
            replace(layer, mixer=self._delta_net()) if kind == _LINEAR else layer
            for layer, kind in zip(spec.layers, self._kinds(), strict=True)
        )
        return replace(spec, layers=tuple(layers))

    def _kinds(self) -> list[str]:
        depth = self.num_hidden_layers
        if self.layer_types is None:
            every = self.full_attention_interval
            return [_LINEAR if (layer + 1) % every else _FULL for layer in range(depth)]
        if len(self.layer_types) != depth:
            raise ShardwrightError(
                f"The config has {len(self.layer_types)} layer_types, and "
                f"num_hidden_layers={depth}."
            )
        for kind in set(self.layer_types) - {_FULL, _LINEAR}:
            raise unsupported("layer_types", kind)
        return self.layer_types

    def _delta_net(self) -> GatedDeltaNet:
        return GatedDeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_taps=self.linear_conv_kernel_dim,
            out_norm=NormSpec("rms", self.rms_norm_eps),  # the one norm with no unit offset
        )


@dataclass(frozen=True)
class _Keys(HybridKeys, qwen_moe.SparseKeys):
    vocab_size: Size = 151936
    hidden_size: Size = 2048
    intermediate_size: Size = 5632
    num_hidden_layers: Count = 48
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 512
    num_experts_per_tok: Count = 10
    norm_topk_prob: bool = True

    @property
    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size


class Qwen3Next(Family):
    title = "Qwen3-Next"
    model_types = ("qwen3_next",)
    keys = _Keys
    skipped: ClassVar = {"mtp.": "the multi-token head"}

    def text_config(self, config: Config) -> Config:
        return with_partial_rope(config)

    def spec(self, config: Config) -> ModelSpec:
        return read_config(config, _Keys).hybrid_model(config)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        names = {**hybrid_origins(layer), **moe.origins(layer)}
        if not isinstance(net := layer.mixer, GatedDeltaNet):
            return names
        # Both are grouped by key head.
        group = net.value_heads // net.key_heads
        values = group * net.value_dim
        qkvz = {"q": net.key_dim, "k": net.key_dim, "v": values, "z": values}
        return {
            **names,
            **fused(f"{LINEAR_ATTENTION}.in_proj_qkvz", qkvz, net.key_heads),
            **fused(f"{LINEAR_ATTENTION}.in_proj_ba", {"b": group, "a": group}, net.key_heads),
        }


def with_partial_rope(config: Config) -> Config:
    """Unless the config says otherwise, a quarter of each head rotates."""
    parameters = rope_config.rope_parameters(config)
    if "partial_rotary_factor" in parameters or "partial_rotary_factor" in config:
        return config
    return config | {"partial_rotary_factor": 0.25}


def convolved_widths(net: GatedDeltaNet) -> dict[str, int]:
    keys = net.key_heads * net.key_dim
    return {"q": keys, "k": keys, "v": net.value_heads * net.value_dim}


def hybrid_origins(layer: LayerSpec) -> dict[str, Layouts]:
    """All but the experts and Gated DeltaNet's input projections."""
    mixer = layer.mixer
    if isinstance(mixer, Attention):  # each head's query rows are followed by its gate's
        widths = {"q": mixer.head_dim, "q_gate": mixer.head_dim}
        return {**llama.NAMES, **fused(llama.NAMES["q"], widths, mixer.heads)}
    assert isinstance(mixer, GatedDeltaNet)
    conv = fused(f"{LINEAR_ATTENTION}.conv1d", convolved_widths(mixer))
    return {
        **llama.NAMES,
        **{f"conv_{name}": replace(origin, depthwise=True) for name, origin in conv.items()},
        "a_log": Origin(f"{LINEAR_ATTENTION}.A_log", bare=True),
        "dt_bias": Origin(f"{LINEAR_ATTENTION}.dt_bias", bare=True),
        "out_norm": f"{LINEAR_ATTENTION}.norm",
        "out": f"{LINEAR_ATTENTION}.out_proj",
    }
