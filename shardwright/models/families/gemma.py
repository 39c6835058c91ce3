"""Gemma 2 and Gemma 3, the latter also inside its multimodal wrapper."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from shardwright.models.families import llama, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import (
    Config,
    activation,
    read_config,
    sliding_windows,
    unsupported,
    unwrapped,
)
from shardwright.models.layer import LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origins
from shardwright.models.rope import Rope
from shardwright.models.sizes import Count, Positive, Size
from shardwright.models.spec import ModelSpec

# `post_attention_layernorm` is not the norm that it is in Llama.
NAMES = llama.NAMES | {
    "attention_post_norm": "layers.{}.post_attention_layernorm",
    "mlp_norm": "layers.{}.pre_feedforward_layernorm",
    "mlp_post_norm": "layers.{}.post_feedforward_layernorm",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class _Gemma2Keys(llama.CommonKeys):
    vocab_size: Size = 256000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    layer_types: list[str] | None = None
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool = False

    @property
    def norm(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps, unit_offset=True)


@dataclass(frozen=True)
class _Gemma3Keys(_Gemma2Keys):
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    sliding_window_pattern: Count = 6
    rope_parameters: dict[str, dict[str, Any] | None] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4

    def parameters_by_type(self) -> dict[str, Config]:
        """The flat keys fill the gaps, and `rope_scaling` concerns only the full layers."""
        given = self.rope_parameters or {}
        default = {"rope_type": "default"}
        full = (given.get(_FULL) or default) | (self.rope_scaling or {})
        return {
            _FULL: {"rope_theta": self.rope_theta} | full,
            _SLIDING: {"rope_theta": self.rope_local_base_freq} | (given.get(_SLIDING) or default),
        }


class Gemma2(Family):
    title = "Gemma 2"
    model_types = ("gemma2",)
    keys = _Gemma2Keys

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Gemma2Keys)
        rope = keys.rope(config)
        return _model(config, keys, full_every=2, ropes={_FULL: rope, _SLIDING: rope}, qk_norm=None)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return NAMES


class Gemma3(Family):
    title = "Gemma 3"
    model_types = ("gemma3", "gemma3_text")
    keys = _Gemma3Keys
    skipped: ClassVar = {
        "vision_tower.": "the vision tower",
        "multi_modal_projector.": "the vision tower",
    }

    def text_config(self, config: Config) -> Config:
        if config["model_type"] == "gemma3_text":
            return config
        text = unwrapped(config, "gemma3_text", "Gemma3ForCausalLM", tied=True)
        if softcap := text.get("final_logit_softcapping"):  # the wrapper's class ignores it
            raise unsupported("text_config.final_logit_softcapping", softcap)
        return text

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Gemma3Keys)
        if keys.attn_logit_softcapping:  # vLLM applies it and transformers does not
            raise unsupported("attn_logit_softcapping", keys.attn_logit_softcapping)
        ropes = {
            kind: rope_config.read_rope(parameters, keys.head_size, keys.max_position_embeddings)
            for kind, parameters in keys.parameters_by_type().items()
        }
        return _model(config, keys, keys.sliding_window_pattern, ropes, qk_norm=keys.norm)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return NAMES

    def with_rope(self, config: Config, theta: float | None, scaling: Config | None) -> Config:
        parameters = read_config(config, _Gemma3Keys).parameters_by_type()
        full = rope_config.corrected(parameters[_FULL], theta, scaling)
        kept = {key: config[key] for key in config if key not in ("rope_scaling", "rope_theta")}
        return kept | {"rope_parameters": parameters | {_FULL: full}}


def _model(
    config: Config,
    keys: _Gemma2Keys,
    full_every: int,
    ropes: Mapping[str, Rope],
    qk_norm: NormSpec | None,
) -> ModelSpec:
    if keys.use_bidirectional_attention:
        raise unsupported("use_bidirectional_attention", True)
    depth = keys.num_hidden_layers
    kinds = keys.layer_types or [
        _SLIDING if (layer + 1) % full_every else _FULL for layer in range(depth)
    ]
    windows = sliding_windows(kinds, depth, keys.sliding_window)
    function = activation("hidden_activation", keys.hidden_activation)
    layers = tuple(
        LayerSpec(
            mixer=keys.attention(
                scale=keys.query_pre_attn_scalar**-0.5,
                softcap=keys.attn_logit_softcapping,
                window=window,
                rope=ropes[kind],
                qk_norm=qk_norm,
                qkv_bias=keys.attention_bias,
                out_bias=keys.attention_bias,
            ),
            feed_forward=Mlp(width=keys.intermediate_size, activation=function, gated=True),
            norm=keys.norm,
            post_norms=True,
        )
        for kind, window in zip(kinds, windows, strict=True)
    )
    return ModelSpec(
        family=config["model_type"],
        hidden=keys.hidden_size,
        vocab=keys.vocab_size,
        context=keys.max_position_embeddings,
        rope=ropes[_FULL],
        embedding_scale=math.sqrt(keys.hidden_size),
        layers=layers,
        final_norm=keys.norm,
        tied=keys.tie_word_embeddings,
        logit_softcap=keys.final_logit_softcapping,
    )
