"""BLOOM."""

from dataclasses import dataclass

from shardwright.models.attention import Attention
from shardwright.models.families.family import Family
from shardwright.models.families.keys import Config, read_config, unsupported, with_aliases
from shardwright.models.layer import LayerSpec
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.origins import Origins, fused, qkv_widths
from shardwright.models.sizes import Count, Size
from shardwright.models.spec import ModelSpec


@dataclass(frozen=True)
class _Keys:
    vocab_size: Size = 250880
    hidden_size: Size = 64
    n_layer: Count = 2
    n_head: Count = 8
    seq_length: Size = 2048
    layer_norm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: bool = False
    pretraining_tp: int = 1
    slow_but_exact: bool = False
    tie_word_embeddings: bool = True


class Bloom(Family):
    title = "BLOOM"
    model_types = ("bloom",)
    keys = _Keys
    exported_prefix = "transformer."

    def text_config(self, config: Config) -> Config:
        return with_aliases(
            config, hidden_size="n_embed", n_head="num_attention_heads", n_layer="num_hidden_layers"
        )

    def spec(self, config: Config) -> ModelSpec:
        keys = read_config(config, _Keys)
        if keys.slow_but_exact and keys.pretraining_tp > 1:  # transformers then drops two biases
            raise unsupported("slow_but_exact", True)
        norm = NormSpec("layer", keys.layer_norm_epsilon)
        layer = LayerSpec(
            mixer=Attention(
                heads=keys.n_head,
                kv_heads=keys.n_head,
                head_dim=keys.hidden_size // keys.n_head,
                alibi="plain",
                qkv_bias=True,
                out_bias=True,
            ),
            feed_forward=Mlp(
                width=4 * keys.hidden_size, activation="gelu_tanh", gated=False, bias=True
            ),
            norm=norm,
            normed_residual=keys.apply_residual_connection_post_layernorm,
        )
        return ModelSpec(
            family="bloom",
            hidden=keys.hidden_size,
            vocab=keys.vocab_size,
            context=keys.seq_length,
            embedding_norm=norm,
            layers=(layer,) * keys.n_layer,
            final_norm=norm,
            tied=keys.tie_word_embeddings,
        )

    def origins(self, config: Config, layer: LayerSpec) -> Origins:
        """The fused rows go KV head by KV head: its query heads, its key, its value."""
        groups = layer.attention.kv_heads
        return {
            "tokens": "word_embeddings",
            "embedding_norm": "word_embeddings_layernorm",
            "attention_norm": "h.{}.input_layernorm",
            **fused(
                "h.{}.self_attention.query_key_value", qkv_widths(layer.attention, groups), groups
            ),
            "out": "h.{}.self_attention.dense",
            "mlp_norm": "h.{}.post_attention_layernorm",
            "up": "h.{}.mlp.dense_h_to_4h",
            "down": "h.{}.mlp.dense_4h_to_h",
            "final_norm": "ln_f",
            "logits": "lm_head",
        }
