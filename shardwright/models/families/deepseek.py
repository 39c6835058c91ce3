"""DeepSeek V3, V3.1 and R1, and Kimi K2 and K2.5, which have the same architecture."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from msgspec import Meta

from shardwright.models.experts import ExpertCount
from shardwright.models.families import llama, moe, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import (
    Config,
    read_config,
    unsupported,
    unwrapped,
    with_aliases,
)
from shardwright.models.latent_attention import LatentAttention, LatentDim
from shardwright.models.layer import LayerSpec
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Positive, Size
from shardwright.models.spec import ModelSpec

_HeadDim = Annotated[int, Meta(ge=1, le=256)]  # what the GPU kernels have room for
_ATTENTION = "layers.{}.self_attn"
_NAMES = llama.NAMES | {
    "q_a": f"{_ATTENTION}.q_a_proj",
    "q_a_norm": f"{_ATTENTION}.q_a_layernorm",
    "q_b": f"{_ATTENTION}.q_b_proj",
    "kv_a": f"{_ATTENTION}.kv_a_proj_with_mqa",
    "kv_a_norm": f"{_ATTENTION}.kv_a_layernorm",
    "kv_b": f"{_ATTENTION}.kv_b_proj",
}
# The publishers' code reads these keys, and transformers takes these values for granted.
_ONLY_VALUES = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "index_topk": None,
}


@dataclass(frozen=True)
class _Keys(moe.GroupedKeys):
    vocab_size: Size = 129280
    hidden_size: Size = 7168
    intermediate_size: Size = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Size = 4096
    moe_intermediate_size: Size = 2048
    n_routed_experts: ExpertCount = 256
    n_group: Count = 8
    topk_group: Count = 4
    routed_scaling_factor: Positive = 2.5
    first_k_dense_replace: int = 3
    q_lora_rank: Size | None = 1536
    kv_lora_rank: LatentDim = 512
    qk_nope_head_dim: _HeadDim = 128
    qk_rope_head_dim: Annotated[int, Meta(ge=2, le=128, multiple_of=2)] = 64
    v_head_dim: _HeadDim = 128
    rope_interleave: bool | None = True
    attention_bias: bool = False


@dataclass(frozen=True)
class _YarnKeys:
    factor: Positive = 1.0
    mscale_all_dim: Annotated[float, Meta(ge=0, le=1e9)] = 0.0


class DeepseekV3(Family):
    title = "DeepSeek V3 and R1, Kimi K2 and K2.5"
    model_types = ("deepseek_v3", "kimi_k2", "kimi_k25")
    keys = _Keys
    skipped: ClassVar = {"vision_tower.": "the vision tower", "mm_projector.": "the vision tower"}
    multi_token_layers = True

    def text_config(self, config: Config) -> Config:
        if config["model_type"] == "kimi_k25":
            config = unwrapped(config, "deepseek_v3", "DeepseekV3ForCausalLM", tied=True)
        config = {key: value for key, value in config.items() if key != "auto_map"}
        config = with_aliases(config, n_routed_experts="num_local_experts")
        return config | {"model_type": "deepseek_v3"}

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        only_values = _ONLY_VALUES | {"num_key_value_heads": keys.num_attention_heads}
        for key, value in only_values.items():
            if config.get(key) not in (value, None):
                raise unsupported(key, config[key])
        attention = _attention(config, keys)
        layers = tuple(
            LayerSpec(mixer=attention, feed_forward=keys.feed_forward(layer), norm=keys.norm)
            for layer in range(keys.num_hidden_layers)
        )
        return ModelSpec(
            family=config["model_type"],
            hidden=keys.hidden_size,
            vocab=keys.vocab_size,
            context=keys.max_position_embeddings,
            rope=attention.rope,
            layers=layers,
            final_norm=keys.norm,
            tied=keys.tie_word_embeddings,
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        assert isinstance(layer.mixer, LatentAttention)
        direct_q = {"q_a": llama.NAMES["q"]} if layer.mixer.q_rank is None else {}
        return {**_NAMES, **direct_q, **moe.origins(layer, shared="shared_experts")}


def _attention(config: Config, keys: _Keys) -> LatentAttention:
    parameters = rope_config.rope_parameters(config)
    rope = rope_config.read_rope(parameters, keys.qk_rope_head_dim, keys.max_position_embeddings)
    scale = (keys.qk_nope_head_dim + keys.qk_rope_head_dim) ** -0.5
    if rope.rope_type != "default":  # YaRN's temperature, which here covers the whole head
        yarn = read_config(parameters, _YarnKeys)
        scale *= (1 + 0.1 * yarn.mscale_all_dim * math.log(max(yarn.factor, 1))) ** 2
    return LatentAttention(
        heads=keys.num_attention_heads,
        q_rank=keys.q_lora_rank,
        kv_rank=keys.kv_lora_rank,
        nope_dim=keys.qk_nope_head_dim,
        value_dim=keys.v_head_dim,
        rope=rope,
        interleaved_rope=bool(keys.rope_interleave),
        scale=scale,
        inner_norm=NormSpec("rms", 1e-6),  # whatever rms_norm_eps is
        bias=keys.attention_bias,
    )
