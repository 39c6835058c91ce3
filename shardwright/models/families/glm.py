"""GLM-4.5: grouped sigmoid routing, and rope on half of each head."""

from dataclasses import dataclass

from shardwright.models.families import llama, moe, rope_config
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, with_aliases
from shardwright.models.layer import LayerSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys(moe.GroupedKeys):
    vocab_size: Size = 151552
    intermediate_size: Size = 10944
    num_hidden_layers: Count = 46
    num_attention_heads: Count = 96
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    """Of q, k and v only."""
    use_qk_norm: bool = False


class Glm4Moe(Family):
    title = "GLM-4.5"
    model_types = ("glm4_moe",)
    keys = _Keys
    multi_token_layers = True

    def text_config(self, config: Config) -> Config:
        return with_aliases(config, n_routed_experts="num_local_experts")

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        parameters = rope_config.rope_parameters({"partial_rotary_factor": 0.5} | config)
        rope = rope_config.read_rope(
            parameters, keys.head_size, keys.max_position_embeddings, partial=True
        )
        qk_norm = keys.norm if keys.use_qk_norm else None
        return keys.model(config, rope, qk_norm=qk_norm, qkv_bias=keys.attention_bias)

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        return {**llama.NAMES, **moe.origins(layer, shared="shared_experts")}
