"""GPT-2 and Cerebras-GPT, whose matrices are stored transposed."""

from dataclasses import dataclass

from shardwright.models.families.family import (
    Config,
    Family,
    Origin,
    activation,
    fused,
    qkv_widths,
    read_config,
)
from shardwright.models.spec import Count, ModelSpec, Size


@dataclass(frozen=True)
class _Keys:
    n_embd: Size
    n_layer: Count
    n_head: Count
    vocab_size: Size
    n_positions: Size = 1024
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


def _spec(config: Config) -> ModelSpec:
    keys = read_config(config, _Keys)
    head_dim = keys.n_embd // keys.n_head
    scale = head_dim**-0.5 if keys.scale_attn_weights and head_dim else 1.0
    by_depth = keys.scale_attn_by_inverse_layer_idx
    return ModelSpec(
        family="gpt2",
        layers=keys.n_layer,
        hidden=keys.n_embd,
        heads=keys.n_head,
        kv_heads=keys.n_head,
        head_dim=head_dim,
        mlp_width=keys.n_inner or 4 * keys.n_embd,
        vocab=keys.vocab_size,
        context=keys.n_positions,
        norm="layer",
        norm_eps=keys.layer_norm_epsilon,
        activation=activation(keys.activation_function),
        gated=False,
        tied=keys.tie_word_embeddings,
        learned_positions=True,
        score_scales=tuple(scale / (1 + by_depth * layer) for layer in range(keys.n_layer)),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def _origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    return {
        "tokens": "wte",
        "positions": "wpe",
        "attention_norm": "h.{}.ln_1",
        **fused("h.{}.attn.c_attn", qkv_widths(spec), transposed=True),
        "out": Origin("h.{}.attn.c_proj", transposed=True),
        "mlp_norm": "h.{}.ln_2",
        "up": Origin("h.{}.mlp.c_fc", transposed=True),
        "down": Origin("h.{}.mlp.c_proj", transposed=True),
        "final_norm": "ln_f",
        "logits": "lm_head",
    }


GPT2 = Family("GPT-2", ("gpt2",), _spec, _origins)
