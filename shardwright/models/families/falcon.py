"""Falcon, in today's config spelling and in the older RefinedWeb one."""

from dataclasses import dataclass

from shardwright.models.attention import Attention
from shardwright.models.families.bloom import Bloom
from shardwright.models.families.family import Family
from shardwright.models.families.keys import (
    Config,
    activation,
    read_config,
    unsupported,
    with_aliases,
)
from shardwright.models.families.rope_config import read_rope, rope_parameters
from shardwright.models.layer import LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origins
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys:
    vocab_size: Size = 65024
    hidden_size: Size = 4544
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 71
    num_kv_heads: Count | None = None
    ffn_hidden_size: Size | None = None
    max_position_embeddings: Size = 2048
    layer_norm_epsilon: float = 1e-5
    activation: str = "gelu"
    alibi: bool = False
    bias: bool = False
    multi_query: bool | None = True
    parallel_attn: bool | None = True
    new_decoder_architecture: bool = False
    num_ln_in_parallel_attn: int | None = None
    tie_word_embeddings: bool = True


class Falcon(Family):
    title = "Falcon"
    model_types = ("falcon", "RefinedWeb", "RefinedWebModel")
    keys = _Keys
    exported_prefix = "transformer."

    def text_config(self, config: Config) -> Config:
        config = with_aliases(config, hidden_size="n_embed")
        if config["model_type"] == "falcon":
            return config
        implied = {"multi_query": False}
        if config["model_type"] == "RefinedWeb":
            implied = {"new_decoder_architecture": True}
        config = with_aliases(
            config,
            num_hidden_layers="n_layer",
            num_attention_heads="n_head",
            num_kv_heads="n_head_kv",
        )
        return implied | config | {"model_type": "falcon"}

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        heads, new = keys.num_attention_heads, keys.new_decoder_architecture
        head_dim = keys.hidden_size // heads
        if new and not keys.parallel_attn:
            raise unsupported("parallel_attn", keys.parallel_attn)
        norms = keys.num_ln_in_parallel_attn or (2 if new else 1)
        if keys.parallel_attn and norms not in ((1, 2) if new else (1,)):
            raise unsupported("num_ln_in_parallel_attn", norms)
        rope = None
        if not keys.alibi:
            rope = read_rope(rope_parameters(config), head_dim, keys.max_position_embeddings)
        layer = LayerSpec(
            mixer=Attention(
                heads=heads,
                kv_heads=1 if keys.multi_query and not new else keys.num_kv_heads or heads,
                head_dim=head_dim,
                rope=rope,
                alibi="scaled_bfloat16" if keys.alibi else None,
                qkv_bias=keys.bias,
                out_bias=keys.bias,
            ),
            feed_forward=Mlp(
                width=keys.ffn_hidden_size or 4 * keys.hidden_size,
                activation=activation("activation", keys.activation),
                gated=False,
                bias=keys.bias,
            ),
            norm=NormSpec("layer", keys.layer_norm_epsilon),
            parallel_residual=bool(keys.parallel_attn),
            shared_norm=bool(keys.parallel_attn) and norms == 1,
        )
        return ModelSpec(
            family="falcon",
            hidden=keys.hidden_size,
            vocab=keys.vocab_size,
            context=keys.max_position_embeddings,
            rope=rope,
            layers=(layer,) * keys.num_hidden_layers,
            final_norm=layer.norm,
            tied=keys.tie_word_embeddings,
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        # BLOOM's rule covers all three layouts: one KV head, one a head, or one a group.
        origins = dict(Bloom().origins(config, layer))
        if layer.parallel_residual and not layer.shared_norm:
            origins |= {"attention_norm": "h.{}.ln_attn", "mlp_norm": "h.{}.ln_mlp"}
        return origins
