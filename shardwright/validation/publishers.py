"""Families that transformers has no class for, as its Llama.

Their configs and tensor names are mapped here a second time, from the publishers' model code, so
that a mistake in models/families is not also the reference's.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.validation.matrices import Matrix

Config = Mapping[str, Any]
Mapped = tuple[str, Callable[[Matrix], Matrix]]
"""A stored tensor's name, and what makes one of Llama's parameters of it."""

_META = "meta-llama"
_NAMES = {
    _META: {
        "embed_tokens": "tok_embeddings",
        "input_layernorm": "attention_norm",
        "self_attn.q_proj": "attention.wq",
        "self_attn.k_proj": "attention.wk",
        "self_attn.v_proj": "attention.wv",
        "self_attn.o_proj": "attention.wo",
        "post_attention_layernorm": "ffn_norm",
        # w2(silu(w1(x)) * w3(x))
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
        "lm_head": "output",
    },
    "baichuan": dict.fromkeys(("q_proj", "k_proj", "v_proj"), "W_pack"),
    "qwen": {
        "embed_tokens": "wte",
        "layers.": "h.",
        "input_layernorm": "ln_1",
        **{f"self_attn.{letter}_proj": "attn.c_attn" for letter in "qkv"},
        "self_attn.o_proj": "attn.c_proj",
        "post_attention_layernorm": "ln_2",
        # c_proj(w1(x) * silu(w2(x)))
        "gate_proj": "w2",
        "up_proj": "w1",
        "down_proj": "c_proj",
        "norm.": "ln_f.",
    },
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def lacks_class(config: Config) -> bool:
    return config["model_type"] in _NAMES


def description(config: Config) -> str:
    added = " with ALiBi in place of rope" if _has_alibi(config) else ""
    added += " with log-n scaling" if _has_logn(config) else ""
    return f"{added}, as the equivalent of {config['model_type']} by a second mapping of ours"


def llama_config(config: Config) -> dict[str, Any]:
    """`config` also has what convert inferred, such as Baichuan's `position_embedding`."""
    if config["model_type"] == _META:
        return _from_params(config)
    if config["model_type"] == "baichuan":
        length = config.get("max_position_embeddings") or config.get("model_max_length", 4096)
        return {**config, "model_type": "llama", "max_position_embeddings": length}
    return {
        **{key: config[key] for key in (*_SIZES, "vocab_size")},
        "model_type": "llama",
        "intermediate_size": config["intermediate_size"] // 2,
        "head_dim": config.get("kv_channels", 128),
        "rms_norm_eps": config.get("layer_norm_epsilon", 1e-6),
        "max_position_embeddings": config.get("seq_length", 8192),
        "rope_theta": config.get("rotary_emb_base", 10000.0),
        "rope_scaling": config.get("rope_scaling"),
        "attention_bias": True,
        "mlp_bias": not config.get("no_bias", True),
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }


def stored_as(parameter: str, config: Config, llama: Any) -> Mapped:
    """For a parameter of Llama, whose config is `llama`."""
    kind, name = config["model_type"], parameter
    for ours, theirs in _NAMES[kind].items():
        name = name.replace(ours, theirs)
    letter = next((one for one in "qkv" if f".{one}_proj." in parameter), None)
    if letter is None:
        is_normalized = parameter == "lm_head.weight" and config.get("norm_head")
        return name, _with_unit_rows if is_normalized else lambda matrix: matrix
    size = llama.head_dim
    heads = llama.num_attention_heads if letter == "q" else llama.num_key_value_heads
    if kind != _META:
        widths = [llama.num_attention_heads * size, *[llama.num_key_value_heads * size] * 2]
        start = sum(widths[: "qkv".index(letter)])
        return name, lambda matrix: matrix.part(range(start, start + heads * size))

    def rearranged(matrix: Matrix) -> Matrix:
        # With more files than KV heads, a head is in several. Rope turns adjacent pairs there.
        rows = torch.arange(matrix.shape[0]).view(heads, -1, size)[:, 0]
        if letter != "v":
            rows = torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1)
        return matrix.pick(rows.flatten())

    return name, rearranged


def meta_split_axis(name: str, shape: tuple[int, ...], config: Config) -> int:
    """wo and w2 are fairscale's RowParallelLinear. Llama 3 changed the embedding's class."""
    if name.startswith("tok_embeddings"):
        return 0 if shape[1] == config["dim"] else 1
    return 1 if name.split(".")[-2] in ("wo", "w2") else 0


def rope_scales_past(config: Config) -> int | None:
    has_ntk = config.get("use_dynamic_ntk", True) and not config.get("rope_scaling")
    return config.get("seq_length", 8192) if config["model_type"] == "qwen" and has_ntk else None


def adapt(model: Any, config: Config) -> None:
    if config["model_type"] == "qwen" and config.get("no_bias", True):  # q, k and v keep theirs
        for layer in model.model.layers:
            layer.self_attn.o_proj.bias = None


def layer_options(config: Config, llama: Any, options: dict[str, Any], length: int) -> None:
    """Change what Llama's model hands a layer, for sequences whose rope is that of `length`."""
    cos, sin = options["position_embeddings"]
    positions = torch.arange(cos.shape[1], device=cos.device)
    if _has_alibi(config):
        slopes = cos.new_tensor(_alibi_slopes(llama.num_attention_heads))
        biases = slopes[:, None, None] * positions
        options["attention_mask"] = biases.where(positions[:, None] >= positions, -torch.inf)[None]
        options["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
    if config["model_type"] != "qwen":
        return
    steps: list[Callable[[Tensor], Tensor]] = []
    if not config.get("rope_scaling"):
        dim = int(llama.head_dim * config.get("rotary_pct", 1.0))
        base = llama.rope_parameters["rope_theta"]
        if trained := rope_scales_past(config):
            alpha = max(2 ** math.ceil(math.log2(length / trained) + 1) - 1, 1)
            base *= alpha ** (dim / (dim - 2))
        angles = positions[:, None] * base ** -(torch.arange(0, dim, 2, device=cos.device) / dim)
        options["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
        steps.append(partial(_rotated, angles=angles))
    growth = ((positions + 1).log() / math.log(config.get("seq_length", 8192))).clamp(min=1)

    def before_scores(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        for step in steps:
            query, key = step(query), step(key)
        return (query * growth[:, None] if _has_logn(config) else query), key

    options["before_scores"] = before_scores


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """Rope on the first features, paired by halves, which Llama's class cannot do."""
    first, second, rest = heads.tensor_split([angles.shape[1], 2 * angles.shape[1]], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _from_params(params: Config) -> dict[str, Any]:
    dim, multiple = params["dim"], params.get("multiple_of", 256)
    width = int((params.get("ffn_dim_multiplier") or 1) * int(2 * 4 * dim / 3))
    scaling = params.get("rope_scaling")
    if params.get("use_scaled_rope") and not scaling:
        scaling = {
            "rope_type": "llama3",
            "factor": float(params.get("rope_scaling_factor") or 8),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return {
        "model_type": "llama",
        "hidden_size": dim,
        "intermediate_size": params.get("ffn_dim") or multiple * math.ceil(width / multiple),
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads"),
        "vocab_size": params["vocab_size"],
        "max_position_embeddings": params["max_seq_len"],
        "rms_norm_eps": params.get("norm_eps") or 1e-5,
        "rope_theta": params.get("rope_theta") or 10000.0,
        "rope_scaling": scaling,
    }


def _has_alibi(config: Config) -> bool:
    return config["model_type"] == "baichuan" and config.get("position_embedding") == "alibi"


def _has_logn(config: Config) -> bool:
    return config["model_type"] == "qwen" and bool(config.get("use_logn_attn", True))


def _alibi_slopes(heads: int) -> list[float]:
    """A geometric series, filled up with every other slope of the next power of two."""
    whole = 2 ** math.floor(math.log2(heads))
    slopes = [2 ** (-8 * (n + 1) / whole) for n in range(whole)]
    return slopes if whole == heads else slopes + _alibi_slopes(2 * whole)[::2][: heads - whole]


def _with_unit_rows(matrix: Matrix) -> Matrix:
    def read(rows: range) -> Tensor:
        return nn.functional.normalize(matrix.read(rows).float())

    return Matrix(matrix.shape, read)
