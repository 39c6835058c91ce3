"""Published configs, with their traps, and the parameter counts that their publishers give."""

import math

import pytest
import tiny
import torch
import transformers
from harness import assert_matches

from shardwright import ShardwrightError
from shardwright.models.config import Corrections, read_model


def spec_of(config, **corrections):
    return read_model(config, Corrections(**corrections)).spec


def llama(kind, hidden, width, layers, heads, kv_heads, vocab, **rest):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "vocab_size": vocab,
    }
    return (
        sizes
        | {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        | rest
    )


def meta(dim, layers, heads, **rest):
    return {
        "model_type": "meta-llama",
        "dim": dim,
        "n_layers": layers,
        "n_heads": heads,
        "n_kv_heads": 8,
    } | rest


LLAMA = llama("llama", 4096, 11008, 32, 32, 32, 32000)
FALCON = {"hidden_size": 4544, "vocab_size": 65024, "multi_query": True}
QWEN25 = llama(
    "qwen2", 3584, 18944, 28, 28, 4, 152064, sliding_window=131072, use_sliding_window=False
)
GEMMA3_27B = {
    "model_type": "gemma3",
    "text_config": {
        **llama("gemma3_text", 5376, 21504, 62, 32, 16, None, head_dim=128),
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}
PUBLISHED = [
    (9_241_705_984, llama("gemma2", 3584, 14336, 42, 16, 8, 256000)),
    (27_009_346_304, GEMMA3_27B),
    (6_738_415_616, LLAMA),
    (68_976_648_192, llama("llama", 8192, 28672, 80, 64, 8, 32000)),
    (68_976_648_192, meta(8192, 80, 64, multiple_of=4096, ffn_dim_multiplier=1.3, vocab_size=-1)),
    (33_743_970_304, meta(8192, 48, 64, ffn_dim_multiplier=1.0, rope_theta=1000000)),
    (7_241_732_096, llama("mistral", 4096, 14336, 32, 32, 8, 32000)),
    (72_287_920_128, llama("qwen", 8192, 49152, 80, 64, None, 152064)),
    (7_615_616_512, QWEN25),
    (13_896_668_160, llama("baichuan", 5120, 13696, 40, 40, None, 125696)),
    (3_821_079_552, llama("phi3", 3072, 8192, 32, 32, 32, 32064)),
    (
        6_921_720_704,
        FALCON
        | {
            "model_type": "falcon",
            "num_attention_heads": 71,
            "num_kv_heads": 71,
            "num_hidden_layers": 32,
        },
    ),
    (6_921_720_704, FALCON | {"model_type": "RefinedWebModel", "n_head": 71, "n_layer": 32}),
    (
        41_303_293_952,
        FALCON
        | {
            "model_type": "RefinedWeb",
            "hidden_size": 8192,
            "n_head": 128,
            "n_head_kv": 8,
            "n_layer": 60,
        },
    ),
    (
        7_069_016_064,
        {"model_type": "bloom", "n_embed": 4096, "n_head": 32, "n_layer": 30, "vocab_size": 250880},
    ),
    (
        12_853_386_240,
        {
            "model_type": "gpt2",
            "n_embd": 5120,
            "n_head": 40,
            "n_layer": 40,
            "n_positions": 2048,
            "vocab_size": 50257,
        },
    ),
]


@pytest.mark.parametrize(("count", "config"), PUBLISHED)
def test_parameter_count(count, config):
    assert spec_of(config).parameter_count == count


QWEN3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
GRANITE = {"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": True}
GLM = {"head_dim": 128, "attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 3}
GLM |= {"n_routed_experts": 160, "moe_intermediate_size": 1536}


@pytest.mark.parametrize(
    ("total", "billions_active", "config"),
    [
        (46_702_792_704, 12.9, llama("mixtral", 4096, 14336, 32, 32, 8, 32000)),
        (30_532_122_624, 3.3, llama("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, **QWEN3_MOE)),
        (1_334_628_352, 0.4, llama("granitemoe", 1024, 512, 24, 16, 8, 49155, **GRANITE)),
        (352_797_814_784, None, llama("glm4_moe", 5120, 12288, 92, 96, 8, 151552, **GLM)),
        (116_829_156_672, None, {"model_type": "gpt_oss"}),
    ],
)
def test_total_and_active_parameters(total, billions_active, config):
    """The publishers of the last two leave the embedding out of their active counts."""
    spec = spec_of(config)
    assert spec.parameter_count == total
    if billions_active:
        assert spec.active_parameter_count / 1e9 == pytest.approx(billions_active, abs=0.06)


def test_a_window_that_is_off():
    assert {layer.mixer.window for layer in spec_of(QWEN25).layers} == {0}


def test_each_spelling_gives_one_spec():
    spellings = [
        {
            "rope_theta": 5e5,
            "rope_scaling": {"type": "linear", "factor": 2},
            "torch_dtype": "float16",
        },
        {
            "rope_theta": 5e5,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            "dtype": "float16",
        },
        {
            "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500000},
            "dtype": "float16",
        },
    ]
    (spec,) = {spec_of(LLAMA | spelling) for spelling in spellings}
    assert (spec.rope.rope_theta, spec.rope.factor, spec.dtype) == (5e5, 2, "float16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"type": "yarm", "factor": 2}}, "Did you mean 'yarn'"),
        ({"rope_scaling": {"factor": 2}}, "no `rope_type`"),
        ({"model_type": "olmo2"}, "'olmo2' is not supported. These are: Llama, Mistral"),
        ({"model_type": "deepseek_v32"}, "'deepseek_v32' is not supported: it has an indexer"),
        ({"model_type": "nemotron_h"}, "'nemotron_h' is not supported: it has Mamba layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ShardwrightError, match=message):
        spec_of(LLAMA | change)


@pytest.mark.parametrize(("dim", "factor"), [(4096, 8), (2048, 32), (3072, 32)])
def test_metas_scaled_rope(dim, factor):
    params = meta(dim, 2, dim // 128, use_scaled_rope=True, rope_theta=5e5)
    model = read_model(params, Corrections())
    rope = model.spec.rope
    assert f"Inferred rope_scaling_factor={factor}," in " ".join(model.notes)
    assert spec_of(params, overrides={"rope_scaling_factor": 4}).rope.factor == 4
    scaling = {
        "rope_type": "llama3",
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    config = transformers.LlamaConfig(
        max_position_embeddings=131072,
        rope_parameters=scaling | {"factor": float(factor), "rope_theta": 5e5},
    )
    cos, _ = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)(
        torch.ones(1), torch.tensor([[100_000]])
    )
    distant = [math.cos(100_000 * frequency) for frequency in rope.frequencies(100_001)]
    assert distant == pytest.approx(cos[0, 0, :64].tolist(), abs=0.02)
    assert spec_of(params, rope_scaling=scaling | {"factor": 16}).rope.factor == 16


def test_the_tensors_decide_the_dtype(shop):
    model = tiny.save("llama", shop.folder / "model", dtype=torch.bfloat16)
    tiny.edit_json(shop.folder / "model/config.json", drop=["dtype"])
    assert shop.build().stages["convert"].metrics["dtype"] == "bfloat16"
    with shop.engine("model.dtype=float32") as engine:
        assert_matches(engine, model)


def test_activations_that_overflow_float16(shop):
    tiny.save("llama", shop.folder / "model", dtype=torch.bfloat16)
    name = "model.layers.0.post_attention_layernorm.weight"
    tiny.edit_weights(
        shop.folder / "model/model.safetensors", lambda tensors: tensors[name].mul_(2000)
    )
    shop.build("until=validate")
    assert "not finite" in shop.refusal("until=validate", "model.dtype=float16")
    with shop.engine("model.dtype=float16") as engine:
        (answer,) = engine.generate([[1, 2, 3]])
    assert (answer.finish_reason, answer.token_ids) == ("error", [])
