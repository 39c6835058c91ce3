"""Llama 1 to 3, Code Llama and Mistral, whose config keys and names several families borrow."""

from dataclasses import dataclass, replace

from shardwright.models.families.family import (
    Config,
    Family,
    Origin,
    activation,
    read_config,
    read_rope,
)
from shardwright.models.spec import Count, ModelSpec, Size

NAMES: dict[str, Origin | str] = {
    "tokens": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "q": "layers.{}.self_attn.q_proj",
    "k": "layers.{}.self_attn.k_proj",
    "v": "layers.{}.self_attn.v_proj",
    "q_norm": "layers.{}.self_attn.q_norm",
    "k_norm": "layers.{}.self_attn.k_norm",
    "out": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
    "logits": "lm_head",
}


@dataclass(frozen=True)
class _Keys:
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    vocab_size: Size
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


@dataclass(frozen=True)
class _WindowKeys:
    sliding_window: Size | None = None


def llama_spec(config: Config) -> ModelSpec:
    keys = read_config(config, _Keys)
    head_dim = keys.head_dim or keys.hidden_size // keys.num_attention_heads
    return ModelSpec(
        family=config["model_type"],
        layers=keys.num_hidden_layers,
        hidden=keys.hidden_size,
        heads=keys.num_attention_heads,
        kv_heads=keys.num_key_value_heads or keys.num_attention_heads,
        head_dim=head_dim,
        mlp_width=keys.intermediate_size,
        vocab=keys.vocab_size,
        context=keys.max_position_embeddings,
        norm_eps=keys.rms_norm_eps,
        activation=activation(keys.hidden_act),
        tied=keys.tie_word_embeddings,
        rope=read_rope(config, head_dim, keys.max_position_embeddings),
        qkv_bias=keys.attention_bias,
        out_bias=keys.attention_bias,
        mlp_bias=keys.mlp_bias,
    )


def sliding_window(config: Config) -> int:
    return read_config(config, _WindowKeys).sliding_window or 0


def windowed_spec(config: Config) -> ModelSpec:
    spec, window = llama_spec(config), sliding_window(config)
    return replace(spec, windows=(window,) * spec.layers if window else ())


def _mistral_spec(config: Config) -> ModelSpec:
    return windowed_spec({"sliding_window": 4096, "num_key_value_heads": 8} | config)


LLAMA = Family("Llama", ("llama",), llama_spec, lambda spec, config: NAMES)
MISTRAL = Family("Mistral", ("mistral",), _mistral_spec, LLAMA.origins)
