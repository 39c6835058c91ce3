"""Qwen 1, and the dense models of Qwen 2 and 3."""

from dataclasses import dataclass, replace

from shardwright.models.families import llama
from shardwright.models.families.family import (
    Config,
    Family,
    Origin,
    fused,
    qkv_widths,
    read_config,
)
from shardwright.models.spec import ModelSpec, Size


@dataclass(frozen=True)
class _Qwen1Keys:
    intermediate_size: Size
    seq_length: Size = 8192
    kv_channels: Size = 128
    layer_norm_epsilon: float = 1e-6
    rotary_emb_base: float = 10000.0
    rotary_pct: float = 1.0
    no_bias: bool = True
    use_dynamic_ntk: bool = True
    use_logn_attn: bool = True


@dataclass(frozen=True)
class _WindowKeys:
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None


def _qwen1_spec(config: Config) -> ModelSpec:
    keys = read_config(config, _Qwen1Keys)
    scaling = {"rope_type": "qwen_ntk" if keys.use_dynamic_ntk else "default"}
    as_llama = {
        "intermediate_size": keys.intermediate_size // 2,  # it counts the gate too
        "head_dim": keys.kv_channels,
        "rms_norm_eps": keys.layer_norm_epsilon,
        "rope_theta": keys.rotary_emb_base,
        "rope_scaling": (config.get("rope_scaling") or scaling) | {"logn": keys.use_logn_attn},
        "partial_rotary_factor": keys.rotary_pct,
        "original_max_position_embeddings": keys.seq_length,
    }
    spec = llama.llama_spec({"max_position_embeddings": keys.seq_length} | config | as_llama)
    return replace(spec, qkv_bias=True, out_bias=not keys.no_bias, mlp_bias=not keys.no_bias)


def _qwen1_origins(spec: ModelSpec, config: Config) -> dict[str, Origin | str]:
    return {
        "tokens": "wte",
        "attention_norm": "h.{}.ln_1",
        **fused("h.{}.attn.c_attn", qkv_widths(spec)),
        "out": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "gate": "h.{}.mlp.w2",
        "up": "h.{}.mlp.w1",
        "down": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
        "logits": "lm_head",
    }


def _later_spec(config: Config) -> ModelSpec:
    config = {"max_position_embeddings": 32768, "sliding_window": 4096} | config
    spec, keys = llama.llama_spec(config), read_config(config, _WindowKeys)
    if not keys.use_sliding_window:
        return spec
    slides = [layer >= keys.max_window_layers for layer in range(spec.layers)]
    if keys.layer_types:
        slides = [kind == "sliding_attention" for kind in keys.layer_types]
    return replace(spec, windows=tuple(llama.sliding_window(config) * on for on in slides))


def _qwen2_spec(config: Config) -> ModelSpec:
    return replace(_later_spec(config), qkv_bias=True, out_bias=False)


def _qwen3_spec(config: Config) -> ModelSpec:
    return replace(_later_spec({"head_dim": 128} | config), qk_norm=True)


QWEN1 = Family("Qwen 1", ("qwen",), _qwen1_spec, _qwen1_origins, transformers_config=None)
QWEN2 = Family("Qwen 2", ("qwen2",), _qwen2_spec, llama.LLAMA.origins)
QWEN3 = Family("Qwen 3 (dense)", ("qwen3",), _qwen3_spec, llama.LLAMA.origins)
