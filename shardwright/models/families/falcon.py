"""Falcon, in today's config spelling and in the older RefinedWeb one."""

from dataclasses import dataclass

from shardwright.models.families import bloom
from shardwright.models.families.family import (
    Config,
    Family,
    Origin,
    activation,
    read_config,
    read_rope,
    renamed,
)
from shardwright.models.spec import Count, ModelSpec, Size


@dataclass(frozen=True)
class _Keys:
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Size
    num_kv_heads: Count | None = None
    ffn_hidden_size: Size | None = None
    max_position_embeddings: Size = 2048
    layer_norm_epsilon: float = 1e-5
    activation: str = "gelu"
    alibi: bool = False
    bias: bool = False
    multi_query: bool = True
    parallel_attn: bool = True
    new_decoder_architecture: bool = False
    num_ln_in_parallel_attn: int | None = None
    tie_word_embeddings: bool = True


def _modern(config: Config) -> Config:
    config = renamed(
        config,
        hidden_size="n_embed",
        num_hidden_layers="n_layer",
        num_attention_heads="n_head",
        num_kv_heads="n_head_kv",
    )
    if config["model_type"] == "RefinedWeb":
        config["new_decoder_architecture"] = True
    elif config["model_type"] == "RefinedWebModel":
        config.setdefault("multi_query", False)
    return config | {"model_type": "falcon"}


def _spec(config: Config) -> ModelSpec:
    keys = read_config(_modern(config), _Keys)
    heads, new = keys.num_attention_heads, keys.new_decoder_architecture
    head_dim, context = keys.hidden_size // heads, keys.max_position_embeddings
    parallel = new or keys.parallel_attn
    return ModelSpec(
        family="falcon",
        layers=keys.num_hidden_layers,
        hidden=keys.hidden_size,
        heads=heads,
        kv_heads=(keys.num_kv_heads or heads) if new else (1 if keys.multi_query else heads),
        head_dim=head_dim,
        mlp_width=keys.ffn_hidden_size or 4 * keys.hidden_size,
        vocab=keys.vocab_size,
        context=context,
        norm="layer",
        norm_eps=keys.layer_norm_epsilon,
        activation=activation(keys.activation),
        gated=False,
        tied=keys.tie_word_embeddings,
        rope=None if keys.alibi else read_rope(config, head_dim, context),
        alibi="falcon" if keys.alibi else None,
        qkv_bias=keys.bias,
        out_bias=keys.bias,
        mlp_bias=keys.bias,
        parallel_residual=parallel,
        shared_norm=parallel and (keys.num_ln_in_parallel_attn or 1 + new) == 1,
    )


def _origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    # BLOOM's rule covers all three layouts: one KV head, one for each head, or one for each group.
    origins = bloom.origins(spec, config)
    if spec.parallel_residual and not spec.shared_norm:
        origins |= {"attention_norm": "h.{}.ln_attn", "mlp_norm": "h.{}.ln_mlp"}
    return origins


FALCON = Family("Falcon", ("falcon", "RefinedWeb", "RefinedWebModel"), _spec, _origins, _modern)
