"""Tiny random models, saved by transformers, and the same weights in other publishers' layouts."""

import copy
import json

import tiny_mixers
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardwright.validation.samples import DEFAULT_TEXT

VOCAB = 301
_SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": VOCAB}
_LLAMA = _SIZES | {
    "intermediate_size": 160,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}
_GEMMA = _LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 20}
_FALCON = _SIZES | {"model_type": "falcon", "bias": True}

CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "llama-biased-tied": _LLAMA
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 32,
    },
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 20},
    "qwen2": _LLAMA
    | {
        "model_type": "qwen2",
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 32},
    "phi3": _LLAMA | {"model_type": "phi3", "partial_rotary_factor": 0.75},
    # Caps this low bend the scores and the logits of so small a model.
    "gemma2": _GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gpt2": _SIZES
    | {"model_type": "gpt2", "n_positions": 128, "scale_attn_by_inverse_layer_idx": True},
    "falcon-multi-query": _FALCON | {"bias": False},
    "falcon-grouped": _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon-one-norm": _FALCON
    | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    "falcon-alibi": _FALCON | {"multi_query": False, "parallel_attn": False, "alibi": True},
    "bloom": _SIZES | {"model_type": "bloom"},
    "bloom-normed-residual": _SIZES
    | {"model_type": "bloom", "apply_residual_connection_post_layernorm": True},
}
_QWEN_MOE = _LLAMA | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS = _LLAMA | {"intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 2}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.15,
    "logits_scaling": 1.5,
}

RECENT = {
    "mixtral": _EXPERTS | {"model_type": "mixtral"},
    "qwen2-moe": _QWEN_MOE
    | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 64, "mlp_only_layers": [0]},
    "qwen3-moe": _QWEN_MOE | {"model_type": "qwen3_moe", "norm_topk_prob": True, "head_dim": 32},
    "granite": _LLAMA | _GRANITE | {"model_type": "granite"},
    "granite-moe": _EXPERTS | _GRANITE | {"model_type": "granitemoe", "tie_word_embeddings": True},
    "gpt-oss": _EXPERTS
    | {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "sliding_window": 20,
        "max_position_embeddings": 131072,
    },
    "glm4-moe": _LLAMA
    | {
        "model_type": "glm4_moe",
        "moe_intermediate_size": 32,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    **tiny_mixers.CONFIGS,
}
"""Families with experts or with other mixers than attention."""


def make(family, **changes):
    """Norms and biases are random too: ones and zeros would hide mistakes."""
    ids = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    keys = (CONFIGS | RECENT)[family] | ids | changes
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        scale = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in family
        parameter.data.normal_(
            float(scale), 0.2 if parameter.ndim == 1 else 1.2 * config.hidden_size**-0.5
        )
        if name.endswith("experts.gate_up_proj_bias"):  # so that some values are clamped
            parameter.data[:, ::16] += 7
            parameter.data[:, 5::16] -= 7
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.add_(torch.randn_like(buffer), alpha=0.1)
    tiny_mixers.adjust(model)
    return model.eval()


def save(family, folder, tokenizer=False, dtype=torch.float32, shard_size="1GB", **changes):
    make(family, **changes).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train([str(DEFAULT_TEXT)], VOCAB, special_tokens=["<end>"], show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
    return load(folder)


def load(folder, **changes):
    if transformers.AutoConfig.from_pretrained(folder).model_type == "gemma2":
        changes["attn_implementation"] = "eager"  # SDPA would drop the softcap
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **changes)


def edit_json(path, drop=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def edit_weights(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    changed = change(tensors)
    path.unlink()
    save_file(changed if isinstance(changed, dict) else tensors, path)


def write(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()},
        folder / "model.safetensors",
    )


_META_NAMES = {
    "embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
    "model.": "",
}
_QWEN_NAMES = {
    "model.embed_tokens": "transformer.wte",
    "model.layers": "transformer.h",
    "model.norm": "transformer.ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "self_attn.fused": "attn.c_attn",
    "self_attn.o_proj": "attn.c_proj",
    "gate_proj": "w2",
    "up_proj": "w1",
    "down_proj": "c_proj",
}


def _rename(state, names):
    for old, new in names.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def _fuse_qkv(model):
    state = model.state_dict()
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj", "fused")] = torch.cat(parts)
    return state


def save_as_meta(model, folder, files, embedding_axis=1, **params):
    config, shards = model.config, [{"rope.freqs": torch.ones(4)} for _ in range(files)]
    size, kv_heads = config.head_dim, config.num_key_value_heads
    for name, tensor in _rename(model.state_dict(), _META_NAMES).items():
        if ".wq" in name or ".wk" in name:
            tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
        if (".wk" in name or ".wv" in name) and files > kv_heads:
            tensor = (
                tensor.unflatten(0, (-1, size))
                .repeat_interleave(files // kv_heads, 0)
                .flatten(0, 1)
            )
        axis = embedding_axis if "tok_" in name else int(".wo" in name or ".w2" in name)
        pieces = [tensor] * files if tensor.ndim == 1 else tensor.tensor_split(files, axis)
        for shard, piece in zip(shards, pieces, strict=True):
            shard[name] = piece if ".wo" in name else piece.clone()  # one stays a strided view
    folder.mkdir()
    for number, shard in enumerate(shards):
        torch.save(shard, folder / f"consolidated.{number:02}.pth")
    given = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
    }
    given |= {
        "n_kv_heads": kv_heads,
        "vocab_size": -1,
        "norm_eps": config.rms_norm_eps,
        "multiple_of": 32,
    }
    (folder / "params.json").write_text(
        json.dumps(given | {"rope_theta": config.rope_parameters["rope_theta"]} | params)
    )


def save_as_baichuan(model, folder, architecture):
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "vocab_size",
        "rms_norm_eps",
    )
    config = {key: getattr(model.config, key) for key in keys} | {
        "model_type": "baichuan",
        "architectures": [architecture],
    }
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_baichuan.BaichuanForCausalLM"}
    write(folder, config, _rename(_fuse_qkv(model), {"fused": "W_pack"}))


def save_as_qwen1(model, folder, **settings):
    keys = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "vocab_size",
        "max_position_embeddings",
    )
    config = {key: getattr(model.config, key) for key in keys} | {
        "model_type": "qwen",
        "kv_channels": 16,
    }
    config |= {"intermediate_size": 2 * model.config.intermediate_size, "no_bias": True, **settings}
    write(folder, config, _rename(_fuse_qkv(model), _QWEN_NAMES))
