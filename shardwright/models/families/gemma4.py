"""Gemma 4 31B and 26B-A4B, also inside their multimodal wrapper."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from shardwright.kernels.operands import Routing
from shardwright.models.attention import Attention
from shardwright.models.experts import ExpertCount, Experts, ExpertsBesideMlp
from shardwright.models.families import gemma, llama, moe, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import (
    Config,
    activation,
    read_config,
    sliding_windows,
    unsupported,
    unwrapped,
)
from shardwright.models.layer import FeedForward, LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.origins import Layouts, Origin, Origins
from shardwright.models.sizes import Count, Positive, Size
from shardwright.models.spec import ModelSpec
from shardwright.system.errors import ShardwrightError

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULT_ROPES: dict[str, Config] = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_NAMES: dict[str, Layouts] = {
    **gemma.NAMES,
    "output_scale": Origin("layers.{}.layer_scalar", bare=True),
    "router": "layers.{}.router.proj",
    "router_norm": Origin("layers.{}.router.scale", bare=True),
    "expert_scale": Origin("layers.{}.router.per_expert_scale", bare=True),
    "dense_post_norm": "layers.{}.post_feedforward_layernorm_1",
    "expert_norm": "layers.{}.pre_feedforward_layernorm_2",
    "expert_post_norm": "layers.{}.post_feedforward_layernorm_2",
}


@dataclass(frozen=True)
class _Keys(llama.CommonKeys):
    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    sliding_window: Size = 512
    layer_types: list[str] | None = None
    rope_parameters: dict[str, dict[str, Any]] | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: str | None = None
    """`vision` concerns only the tokens of images."""
    global_head_dim: Size = 512
    attention_k_eq_v: bool = False
    num_global_key_value_heads: Count | None = None
    """Only with attention_k_eq_v."""
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Size | None = None
    hidden_size_per_layer_input: int | None = 256
    num_kv_shared_layers: int = 0

    @property
    def kinds(self) -> list[str]:
        """The last layer is a full one, whatever the config says."""
        kinds = self.layer_types or [
            _SLIDING if (layer + 1) % 6 else _FULL for layer in range(self.num_hidden_layers)
        ]
        return [*kinds[:-1], _FULL]

    @property
    def ropes(self) -> dict[str, Config]:
        return self.rope_parameters or _DEFAULT_ROPES

    def mixer(self, kind: str, window: int) -> Attention:
        head_dim = self.global_head_dim if kind == _FULL else self.head_size
        v_from_k = kind == _FULL and self.attention_k_eq_v
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if v_from_k:
            kv_heads = self.num_global_key_value_heads or kv_heads
        if kind not in self.ropes:
            raise ShardwrightError(f"The model's config has no rope_parameters for {kind}.")
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=1.0,
            window=window,
            rope=rope_config.read_rope(self.ropes[kind], head_dim, self.max_position_embeddings),
            qk_norm=self.norm,
            v_norm=True,
            v_from_k=v_from_k,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def feed_forward(self, layer: int) -> FeedForward:
        function = activation("hidden_activation", self.hidden_activation)
        mlp = Mlp(width=self.intermediate_size, activation=function, gated=True)
        if not self.enable_moe_block:
            return mlp
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ShardwrightError(
                "The model's config has enable_moe_block, so it needs num_experts, top_k_experts "
                "and moe_intermediate_size."
            )
        experts = Experts(
            count=self.num_experts,
            width=self.moe_intermediate_size,
            activation=function,
            routing=Routing(top_k=self.top_k_experts, logit_scale=self.hidden_size**-0.5),
        )
        return ExpertsBesideMlp(mlp=mlp, experts=experts, norm=self.norm)


@dataclass(frozen=True)
class _PerLayerKeys:
    per_layer_config: dict[str, dict[str, Any]] | None = None


class Gemma4(Family):
    title = "Gemma 4 (31B and 26B-A4B)"
    model_types = ("gemma4", "gemma4_text")
    keys = _Keys
    loads_separate_experts = False
    skipped: ClassVar = {
        "vision_tower.": "the vision tower",
        "embed_vision.": "the vision tower",
        "audio_tower.": "the audio tower",
        "embed_audio.": "the audio tower",
    }

    def text_config(self, config: Config) -> Config:
        if config["model_type"] == "gemma4":
            config = unwrapped(config, "gemma4_text", "Gemma4ForCausalLM", tied=True)
        return _with_global_keys(config) if "per_layer_config" in config else config

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        _refuse_what_is_missing(config, keys)
        windows = sliding_windows(keys.kinds, keys.num_hidden_layers, keys.sliding_window)
        layers = tuple(
            LayerSpec(
                mixer=keys.mixer(kind, windows[layer]),
                feed_forward=keys.feed_forward(layer),
                norm=keys.norm,
                post_norms=True,
                output_scale=True,
            )
            for layer, kind in enumerate(keys.kinds)
        )
        return ModelSpec(
            family=config["model_type"],
            hidden=keys.hidden_size,
            vocab=keys.vocab_size,
            context=keys.max_position_embeddings,
            rope=layers[-1].mixer.rope,
            embedding_scale=math.sqrt(keys.hidden_size),
            layers=layers,
            final_norm=keys.norm,
            tied=keys.tie_word_embeddings,
            logit_softcap=keys.final_logit_softcapping,
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        if layer.experts is None:
            return _NAMES
        stacked = moe.in_memory("layers.{}.experts", layer.experts.width)
        return _NAMES | moe.any_of(stacked, moe.one_by_one("layers.{}.experts"), stacked)

    def with_rope(self, config: Config, theta: float | None, scaling: Config | None) -> Config:
        ropes = read_config(config, _Keys).ropes
        full = rope_config.corrected(ropes.get(_FULL, {}), theta, scaling)
        return config | {"rope_parameters": ropes | {_FULL: full}}


def _refuse_what_is_missing(config: Config, keys: _Keys) -> None:
    for key, feature in [
        ("hidden_size_per_layer_input", "per-layer embeddings"),
        ("num_kv_shared_layers", "layers that share keys and values"),
    ]:
        if value := getattr(keys, key):
            raise ShardwrightError(
                f"This Gemma 4 has {feature} ({key}={value}), as E2B and E4B do. Shardwright "
                "does not implement them. The 31B and the 26B-A4B are supported."
            )
    if keys.use_bidirectional_attention not in (None, "vision"):
        raise unsupported("use_bidirectional_attention", keys.use_bidirectional_attention)
    if config.get("rope_scaling"):
        raise unsupported("rope_scaling", config["rope_scaling"])


def _with_global_keys(config: Config) -> Config:
    """transformers saves the full layers' sizes as a `per_layer_config`, which then outranks the
    published keys. Put them back. One that says anything else stays, and is refused."""
    keys = read_config(config, _Keys)
    given = read_config(config, _PerLayerKeys).per_layer_config or {}
    by_layer = {layer.lstrip("0") or "0": changes for layer, changes in given.items() if changes}
    full = by_layer.get(str(len(keys.kinds) - 1), {})
    expected = {str(layer): full for layer, kind in enumerate(keys.kinds) if kind == _FULL and full}
    allowed = {"head_dim", "num_key_value_heads"} if keys.attention_k_eq_v else {"head_dim"}
    if by_layer != expected or not full.keys() <= allowed:
        return config
    return {key: value for key, value in config.items() if key != "per_layer_config"} | {
        "global_head_dim": full.get("head_dim", keys.head_size),
        "num_global_key_value_heads": full.get("num_key_value_heads"),
    }
