"""Each key of transformers' config class, changed in turn: we match, refuse, or it is harmless."""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from harness import logprobs

from shardwright import ShardwrightError
from shardwright.models.config import Corrections, read_model

TOKENS = list(range(3, 27))
SMALL = {"hidden_size": 48, "vocab_size": 32}
HYBRID = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 3}
BASES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3", "gemma2", "gemma3", "gpt2"), SMALL),
    **dict.fromkeys(("bloom", "falcon-grouped", "falcon-multi-query"), SMALL),
    "qwen3": SMALL | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    **dict.fromkeys(("mixtral", "granite", "granite-moe"), SMALL),
    **dict.fromkeys(("glm4-moe", "gpt-oss"), SMALL | {"head_dim": 8}),
    "qwen2-moe": SMALL | {"use_sliding_window": True, "sliding_window": 20},
    "qwen3-moe": SMALL | {"mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 20},
    **dict.fromkeys(("qwen3.5", "qwen3.5-moe", "qwen3-next"), HYBRID),
    "deepseek-v3": SMALL | {"num_key_value_heads": None, "rope_scaling": None},
    "gemma4-moe": SMALL | {"head_dim": 8},
    "ministral3": SMALL | {"head_dim": 8},
}

HARMLESS = {
    # Bookkeeping, and what only generation, training or a classifier reads.
    *("architectures", "transformers_version", "dtype", "use_cache", "return_dict"),
    *("output_hidden_states", "is_encoder_decoder", "id2label", "label2id", "problem_type"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
    *("attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    "summary_first_dropout",
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    # The multi-token head is left out.
    *("num_mtp_layers", "num_nextn_predict_layers"),
    # The same sums in another order.
    *("chunk_size_feed_forward", "pretraining_tp", "slow_but_exact", "reorder_and_upcast_attn"),
    # Its weights, if the checkpoint has them, are refused as tensors with no place.
    "add_cross_attention",
}
OVERRULED = {
    "falcon-grouped": {"multi_query"},
    "falcon-multi-query": {"num_kv_heads"},
    # Only per-layer embeddings and shared KV layers read these.
    "gemma4-moe": {"vocab_size_per_layer_input", "use_double_wide_mlp"},
    "gpt-oss": {"hidden_act"},  # its class has its own activation
    "qwen3-moe": {"num_experts"},  # by its alias
    "phi3": {"original_max_position_embeddings"},  # only longrope reads it
}
"""Keys that do nothing beside another key of that base."""

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
VALUES = {
    "hidden_size": [96],
    "n_embd": [96],
    "n_embed": [96],
    "num_attention_heads": [12],
    "n_head": [3],
    "num_key_value_heads": [2, None],
    "num_kv_heads": [3],
    "head_dim": [16],
    "num_hidden_layers": [1],
    "n_layer": [1],
    "num_ln_in_parallel_attn": [1, 2],
    "max_window_layers": [0],
    "sliding_window": [5, None],
    "sliding_window_pattern": [1],
    "attention_chunk_size": [4],
    "layer_types": [["sliding_attention"] * 2, ["full_attention", "linear_attention"]],
    "rms_norm_eps": [0.3],
    "layer_norm_epsilon": [0.3],
    "attn_logit_softcapping": [0.7, None],
    "final_logit_softcapping": [0.7, None],
    "multi_query": [True, False, None],
    "parallel_attn": [False, None],
    "is_causal": [False],
    "use_bidirectional_attention": [True, "all", "vision"],
    "per_layer_config": [{"1": {"intermediate_size": 32}}],
    "mlp_only_layers": [[1]],
    "first_k_dense_replace": [0, 2],
    "decoder_sparse_step": [3],
    "n_group": [2],
    "swiglu_limit": [0.5],
    "full_attention_interval": [1, 3],
    "linear_num_key_heads": [3],
    "q_lora_rank": [32, None],
    "attn_output_gate": [False],
    "global_head_dim": [16],
    "num_global_key_value_heads": [2, None],
    "rope_theta": [50.0],
    "rope_local_base_freq": [50.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [16],
    "rope_parameters": [
        {"rope_type": "linear", "factor": 3.0, "rope_theta": 70.0, "attention_factor": 2.0},
        {"rope_type": "default", "rope_theta": 70.0, "logn": True, "dim": 2},
        {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 9.0}},
    ],
    "rope_scaling": [YARN | {"beta_fast": 2.0, "mscale": 2.0, "mscale_all_dim": 0.5}],
    **dict.fromkeys(
        ("hidden_act", "hidden_activation", "activation", "activation_function"), ("relu", "mish")
    ),
    "architectures": [["Other"]],
    "dtype": ["bfloat16"],
    "id2label": [{"0": "only"}],
    "label2id": [{"only": 0}],
    "problem_type": ["regression"],
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), (1,)),
    **dict.fromkeys(("transformers_version", "summary_type", "summary_activation"), ("tanh",)),
}
UNDECLARED = (
    *("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor", "head_dim"),
    *("original_max_position_embeddings", "sliding_window", "sliding_window_pattern", "n_embed"),
    *("layer_types", "attention_chunk_size", "is_causal", "per_layer_config", "hidden_act"),
    *("attention_bias", "mlp_bias", "full_attention_interval", "attn_output_gate"),
    *("global_head_dim", "num_global_key_value_heads"),
)
"""Keys that some class reads without declaring them, or that another family's class declares."""


def other_values(key, present):
    if key in VALUES:
        return [value for value in VALUES[key] if value != present]
    if isinstance(present, bool) or key.endswith("_bias"):
        return [not present]
    return [0.1 if "drop" in key or key == "initializer_range" else (present or 16) * 2]


def their_config(config):
    Path("config").mkdir(exist_ok=True)
    Path("config/config.json").write_text(json.dumps(config))
    return transformers.AutoConfig.from_pretrained("config")


def their_model(config):
    """Its weights depend only on their names and shapes. None if transformers cannot run it."""
    try:
        attention = "sdpa" if config["model_type"] == "falcon" else "eager"
        model = transformers.AutoModelForCausalLM.from_config(
            their_config(config), attn_implementation=attention, dtype=torch.float32
        )
        for name, parameter in model.eval().named_parameters():
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.normal_(float(parameter.ndim == 1), 0.2, generator=generator)
        with torch.inference_mode():
            logits = model(torch.tensor([TOKENS]), use_cache=False, return_dict=True).logits
    except Exception:
        return None, None
    return model, logits[0].log_softmax(-1)


def our_spec(config):
    return read_model(config, Corrections(dtype="float32")).spec


def our_logprobs(shop, config, model):
    shutil.rmtree("model", ignore_errors=True)
    tiny.write(Path("model"), config, {n: t.clone() for n, t in model.state_dict().items()})
    with shop.engine("model.dtype=float32", "limits.max_seq_len=32") as engine:
        return logprobs(engine, TOKENS, decoded=1)


def base_config(family):
    """With the names that its class declares, and no key that would outrank a changed one."""
    config = (
        (tiny.CONFIGS | tiny.RECENT)[family]
        | BASES[family]
        | {"pad_token_id": 0, "eos_token_id": 0}
    )
    aliases = their_config(config).attribute_map
    return {aliases.get(key, key): value for key, value in config.items()} | {"bos_token_id": 0}


def declared_keys(config):
    return [field.name for field in dataclasses.fields(their_config(config))]


@pytest.mark.parametrize("family", BASES)
def test_each_key_changed(shop, family):
    base = base_config(family)
    resolved, declared = their_config(base), declared_keys(base)
    base_spec, (_, base_logprobs) = our_spec(base), their_model(base)
    matched = set()
    for key in dict.fromkeys([*declared, *resolved.attribute_map, *UNDECLARED]):
        for value in other_values(key, base[key] if key in base else getattr(resolved, key, None)):
            config = base | {key: value}
            model, expected = their_model(config)
            if model is None:
                continue
            try:
                spec = our_spec(config)
            except ShardwrightError as error:
                assert key in str(error), f"{key}={value} is refused, but not by name"
                continue
            if spec == base_spec:
                assert torch.allclose(expected, base_logprobs, atol=1e-4), f"{key}={value} is lost"
            else:
                error = (our_logprobs(shop, config, model) - expected).abs().max()
                assert error < 1e-3, f"{key}={value} is off by {error}"
                matched.add(key)
    unexplained = set(declared) - matched - HARMLESS - OVERRULED.get(family, set())
    assert not [key for key in unexplained if not is_always_refused(base, key, resolved)]
    assert len(matched) >= 6


def is_always_refused(base, key, resolved):
    """Every value that we tried is refused, or was the one in effect."""
    refused = False
    for value in other_values(key, base[key] if key in base else getattr(resolved, key, None)):
        try:
            our_spec(base | {key: value})
        except ShardwrightError:
            refused = True
    return refused


@pytest.mark.parametrize("family", BASES)
def test_each_key_left_out(shop, family):
    """It takes the default of transformers' class, whose model is too large to run."""
    bare = {"model_type": base_config(family)["model_type"]}
    if family == "glm4-moe":  # its class's defaults give rope an odd number of features
        bare["head_dim"] = 128
    if family.startswith("gemma4"):  # its default is a model with per-layer embeddings
        bare["hidden_size_per_layer_input"] = 0
    assert our_spec(bare) == our_spec(json.loads(their_config(bare).to_json_string(use_diff=False)))
    base = base_config(family)
    for key in base.keys() - {"model_type"}:
        config = {name: value for name, value in base.items() if name != key}
        try:
            spelled_out = json.loads(their_config(config).to_json_string(use_diff=False))
            spec = our_spec(spelled_out)
        except Exception:  # the default does not fit the other sizes
            continue
        assert our_spec(config) == spec, key


@pytest.mark.parametrize("theta", [10000.0, 500.0])
def test_rope_scaling_beside_rope_parameters(shop, theta):
    config = base_config("qwen3") | {
        "rope_parameters": {"rope_type": "default", "rope_theta": theta},
        "rope_scaling": YARN,
    }
    model, expected = their_model(config)
    torch.testing.assert_close(our_logprobs(shop, config, model), expected, atol=1e-3, rtol=0)
    notes = " ".join(read_model(config, Corrections()).notes)
    assert ("model.rope_theta=500.0" in notes) == (theta == 500)
    corrected = read_model(config, Corrections(rope_theta=theta))
    assert (corrected.spec.rope.rope_theta, corrected.spec.rope.factor) == (theta, 4)
    assert not corrected.notes
