"""Llama 1 to 3, Code Llama and Mistral, whose config keys and names several families borrow."""

import math
from dataclasses import asdict, dataclass, replace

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

_ROPE_KEYS = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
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


def config_of(spec: ModelSpec, length: int) -> Config:
    """The Llama with these shapes and, for sequences of `length` tokens, this rope."""
    config = {
        "model_type": "llama",
        "hidden_size": spec.hidden,
        "intermediate_size": spec.mlp_width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "vocab_size": spec.vocab,
        "rms_norm_eps": spec.norm_eps,
        "max_position_embeddings": spec.context,
    }
    if (rope := spec.rope) is None:
        return config
    fields, trained = asdict(rope), rope.original_max_position_embeddings
    parameters = {
        key: fields[key] for key in ("rope_type", "rope_theta", *_ROPE_KEYS.get(rope.rope_type, ()))
    }
    if rope.rope_type in ("llama3", "yarn", "longrope"):
        parameters["original_max_position_embeddings"] = trained
    if rope.rope_type == "qwen_ntk":
        alpha = max(2 ** math.ceil(math.log2(length / trained) + 1) - 1, 1)
        parameters = {
            "rope_type": "default",
            "rope_theta": rope.rope_theta * alpha ** (rope.dim / (rope.dim - 2)),
        }
    return config | {"rope_parameters": parameters}


LLAMA = Family("Llama", ("llama",), llama_spec, lambda spec, config: NAMES)
MISTRAL = Family("Mistral", ("mistral",), _mistral_spec, LLAMA.origins)
