"""Tiny models with Gated DeltaNet, latent attention or unlike heads, and their Hub layouts."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

_SIZES = {
    "hidden_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "vocab_size": 301,
    "max_position_embeddings": 512,
}
_HYBRID = _SIZES | {
    "num_key_value_heads": 2,
    "head_dim": 32,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_YARN = {"factor": 16.0, "original_max_position_embeddings": 32, "mscale_all_dim": 1.0}
_DEEPSEEK = _SIZES | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 6,
    "intermediate_size": 160,
    "rms_norm_eps": 1e-2,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_scaling": _YARN | {"type": "yarn", "mscale": 1.0},
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
}
_GEMMA = _SIZES | {
    "model_type": "gemma4_text",
    "intermediate_size": 160,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}

CONFIGS = {
    "qwen3.5": _HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 160},
    "qwen3.5-moe": _HYBRID | _QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3-next": _HYBRID
    | _QWEN_EXPERTS
    | {"model_type": "qwen3_next", "intermediate_size": 160, "mlp_only_layers": [0]},
    "deepseek-v3": _DEEPSEEK,
    "gemma4": _GEMMA,
    "gemma4-moe": _GEMMA
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "ministral3": _SIZES
    | {
        "model_type": "ministral3",
        "intermediate_size": 160,
        "num_key_value_heads": 3,
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "llama_4_scaling_beta": 0.5},
    },
}

_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
_VISION |= {"num_attention_heads": 1}
WRAPPERS = {
    "qwen3.5": ("qwen3_5", _QWEN_VISION | {"out_hidden_size": 96}),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN_VISION | {"out_hidden_size": 96}),
    "deepseek-v3": ("kimi_k25", _VISION),
    "gemma4": ("gemma4", _VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "gemma4-moe": ("gemma4", _VISION | {"num_key_value_heads": 1, "position_embedding_size": 4}),
    "mistral": ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 16}),
    "ministral3": ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 16}),
}
"""By text model: the wrapper's model_type, and a vision_config."""


def adjust(model):
    """Move random weights to where a trained model's are, so that every part matters."""
    for name, parameter in model.named_parameters():
        if model.config.model_type == "gemma4_text" and parameter.ndim == 1:
            parameter.data += 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
        elif name.endswith("A_log"):  # heads that remember from one token to hundreds
            parameter.data += torch.linspace(-6, 0, len(parameter))
        elif name.endswith("conv1d.weight"):
            parameter.data *= 0.5 / parameter.data.std()
        elif hasattr(model.config, "linear_key_head_dim") and "linear_attn" not in name:
            parameter.data -= float(name.endswith("norm.weight"))  # the multiplier is 1 + weight


def wrapped(family, model):
    """transformers' multimodal model around a text model's weights."""
    model_type, vision = WRAPPERS[family]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=copy.deepcopy(model.config),
        vision_config=dict(vision),
        tie_word_embeddings=model.config.tie_word_embeddings,
    )
    config.text_config.pad_token_id = 0
    wrapper = transformers.AutoModelForImageTextToText.from_config(config)
    wrapper.model.language_model.load_state_dict(model.model.state_dict())
    wrapper.lm_head.load_state_dict(model.lm_head.state_dict())
    return wrapper.eval()


def save_as_published(family, model, text_config, folder):
    """With the Hub's names and keys, and a file of tensors that text does not need."""
    config, state = dict(text_config), model.state_dict()
    model.save_pretrained(folder)
    if family in ("qwen3-next", "deepseek-v3"):  # each expert is a module of its own
        state = load_file(folder / "model.safetensors")
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    wrapper, prefix, head, unused = WRAPPERS.get(family, [None])[0], "model.", "", []
    if wrapper in ("kimi_k25", "mistral3"):
        prefix, head = "language_model.model.", "language_model."
        projector = "mm_projector" if wrapper == "kimi_k25" else "multi_modal_projector"
        unused = ["vision_tower.norm.weight", f"{projector}.norm.weight"]
    elif wrapper == "gemma4":
        prefix = "model.language_model."
        unused = [f"model.{part}.norm.weight" for part in ("vision_tower", "embed_vision")]
    elif wrapper:
        prefix, unused = "model.language_model.", ["model.visual.norm.weight"]
    if family.startswith("qwen"):
        unused.append("mtp.fc.weight")
    if family == "deepseek-v3":
        config |= {"model_type": "kimi_k2", "num_nextn_predict_layers": 1}
        unused.append(f"{prefix}layers.{config['num_hidden_layers']}.eh_proj.weight")
    if wrapper:
        tied = model.config.tie_word_embeddings
        config = {"model_type": wrapper, "text_config": config, "tie_word_embeddings": tied}

    def published(name):
        return prefix + name.removeprefix("model.") if name.startswith("model.") else head + name

    files = {
        "model-00001-of-00002.safetensors": {published(n): t.clone() for n, t in state.items()},
        "model-00002-of-00002.safetensors": {name: torch.ones(2) for name in unused},
    }
    (folder / "model.safetensors").unlink()
    for file, tensors in files.items():
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
