"""BLOOM."""

from dataclasses import dataclass

from shardwright.models.families.family import (
    Config,
    Family,
    Origin,
    fused,
    qkv_widths,
    read_config,
    renamed,
)
from shardwright.models.spec import Count, ModelSpec, Size


@dataclass(frozen=True)
class _Keys:
    hidden_size: Size
    n_layer: Count
    n_head: Count
    vocab_size: Size
    seq_length: Size = 2048
    layer_norm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: bool = False
    tie_word_embeddings: bool = True


def _spec(config: Config) -> ModelSpec:
    older = {
        "hidden_size": "n_embed",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
    }
    keys = read_config(renamed(config, **older), _Keys)
    return ModelSpec(
        family="bloom",
        layers=keys.n_layer,
        hidden=keys.hidden_size,
        heads=keys.n_head,
        kv_heads=keys.n_head,
        head_dim=keys.hidden_size // keys.n_head,
        mlp_width=4 * keys.hidden_size,
        vocab=keys.vocab_size,
        context=keys.seq_length,
        norm="layer",
        norm_eps=keys.layer_norm_epsilon,
        activation="gelu_tanh",
        gated=False,
        tied=keys.tie_word_embeddings,
        alibi="plain",
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        embedding_norm=True,
        normed_residual=keys.apply_residual_connection_post_layernorm,
    )


def origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    """The fused rows go KV head by KV head: its query heads, its key, its value."""
    groups = spec.kv_heads
    return {
        "tokens": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "attention_norm": "h.{}.input_layernorm",
        **fused("h.{}.self_attention.query_key_value", qkv_widths(spec, groups), groups),
        "out": "h.{}.self_attention.dense",
        "mlp_norm": "h.{}.post_attention_layernorm",
        "up": "h.{}.mlp.dense_h_to_4h",
        "down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "logits": "lm_head",
    }


BLOOM = Family("BLOOM", ("bloom",), _spec, origins)
