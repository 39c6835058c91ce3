"""`pipeline=export`: transformers, with the compressed-tensors library, loads what it writes."""

import json
from pathlib import Path

import compressed_tensors.quantization as ct
import pytest
import tiny
import tiny_mixers
import torch
import transformers
from harness import CALIBRATION, assert_close_when_rounded, assert_matches, weights_of
from safetensors.torch import load_file
from test_float_formats import WIDE, compress, save_gpt_oss
from test_quantized_sources import save_gptq, shuffled

EXPORT = ("pipeline=export", "until=null", "output=exported")


def check_export(shop, *words):
    assert shop.build(*EXPORT, *words).export == Path("exported").absolute()
    model = tiny.load("exported")
    with shop.engine(*words) as engine:
        exact = engine.manifest.scheme.method != "smoothquant"
        tolerance = 5e-2 if engine.manifest.scheme.quantizes_activations else 1e-3
        if exact:
            assert_matches(engine, model, tolerance=tolerance)
        else:
            assert_close_when_rounded(engine, model)


@pytest.mark.parametrize("method", ["none", "int8", "int4", "fp8", "gptq", "awq", "smoothquant"])
def test_each_scheme(shop, llama, method):
    check_export(shop, f"quantize={method}", *CALIBRATION)
    assert Path("exported/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()
    ours = weights_of("engine")
    assert weights_of(shop.build("model.source=exported").engine) == ours


@pytest.mark.parametrize("family", ["llama-biased-tied", "phi3", "bloom", "gemma2", "gemma3"])
def test_fused_and_tied_families(shop, family):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    check_export(shop, "quantize=awq", *CALIBRATION, 'quantize.ignore=["layer-000.q"]')
    check_export(shop, "quantize=int8", "quantize.group_size=16", "quantize.head=true")


@pytest.mark.parametrize(
    "family", ["mixtral", "granite-moe", "gpt-oss", "qwen3-next", "deepseek-v3", "gemma4-moe"]
)
def test_experts_and_other_mixers(shop, family):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    check_export(shop)
    words = ("quantize=awq", *CALIBRATION)
    ours = weights_of(shop.build(*words).engine)
    if shop.build(*EXPORT, *words).metrics("export")["notes"]:  # transformers cannot load it
        assert weights_of(shop.build("model.source=exported").engine) == ours
        words += ('quantize.ignore=["*.expert_*"]',)
    check_export(shop, *words)


@pytest.mark.parametrize(
    ("method", "words", "preset"),
    [
        ("fp8-block", (), "FP8_BLOCK"),
        ("nvfp4", (), "NVFP4A16"),
        ("mxfp4", CALIBRATION, "MXFP4A16"),
    ],
)
def test_published_formats(shop, method, words, preset):
    tiny.save(
        "llama", shop.folder / "model", tokenizer=True, hidden_size=384, intermediate_size=256
    )
    words = (f"quantize={method}", *words)
    shop.build(*EXPORT, *words)
    config = json.loads(Path("exported/config.json").read_text())["quantization_config"]
    ours = ct.QuantizationScheme(**config["config_groups"]["group_0"])
    theirs = ct.preset_name_to_scheme(preset, ["Linear"])
    assert ours.model_dump(exclude="format") == theirs.model_dump(exclude="format")
    with shop.engine(*words) as engine:
        assert_matches(engine, _with_float_activations("exported"))
    expected = weights_of("engine")
    assert weights_of(shop.build("model.source=exported").engine) == expected


def _with_float_activations(folder):
    model = tiny.load(folder)
    model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False
    return torch.nn.Module.float(model)  # FP4 comes out as bfloat16, which holds it exactly


def test_a_mixed_source_and_partial_blocks(shop):
    targets = {"FP8_BLOCK": ["re:.*mlp.*proj"], "FP8": ["re:.*self_attn.*proj"]}
    model = compress("llama", targets, **WIDE)
    expected = weights_of(shop.build().engine)
    shop.build(*EXPORT)
    with shop.engine("model.source=exported") as engine:
        assert_matches(engine, model)
        assert_matches(engine, _with_float_activations("exported"))
    assert weights_of("engine") == expected


def test_gpt_oss_stays_as_published(shop):
    save_gpt_oss()
    assert not shop.build(*EXPORT).metrics("export")["notes"]
    ours = {
        k: v for path in Path("exported").glob("*.safetensors") for k, v in load_file(path).items()
    }
    torch.testing.assert_close(ours, load_file("model/model.safetensors"), atol=0, rtol=0)
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    model = torch.nn.Module.float(tiny.load("exported", quantization_config=dequantizing))
    with shop.engine("model.source=exported") as engine:
        assert_matches(engine, model)


def test_formats_that_cannot_be_exported(shop):
    save_gptq("llama", order=shuffled)
    assert "activation order" in shop.refusal(*EXPORT)
    tiny.save("phi3", shop.folder / "fused")
    assert "fill whole blocks" in shop.refusal(*EXPORT, "model.source=fused", "quantize=fp8-block")


@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek-v3", "gemma4", "ministral3"])
def test_a_wrapper_becomes_its_text_model(shop, family):
    model = tiny.make(family)
    tiny_mixers.save_as_published(family, model, tiny.RECENT[family], shop.folder / "model")
    shop.build(*EXPORT)
    exported, tokens = tiny.load("exported"), torch.arange(40)[None]
    assert type(exported) is type(model)
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits)


def test_float32_routers_do_not_decide_the_dtype(shop):
    """In this export they outnumber the other float matrices."""
    tiny.save("mixtral", shop.folder / "model", dtype=torch.bfloat16, num_hidden_layers=3)
    expected = weights_of(shop.build("quantize=mxfp4").engine)
    shop.build(*EXPORT, "quantize=mxfp4")
    assert weights_of(shop.build("model.source=exported").engine) == expected


def test_falcon(shop):
    """transformers fails on any Falcon whose weights are packed, so this one is fp8."""
    tiny.save("falcon-grouped", shop.folder / "model")
    check_export(shop, "quantize=fp8")


def test_gpt2_only_in_float(shop):
    tiny.save("gpt2", shop.folder / "model", dtype=torch.float16)
    check_export(shop, "model.dtype=float32")
    assert "Conv1D" in shop.refusal(*EXPORT, "quantize=int8")


@pytest.mark.parametrize("bits", [4, 8])
def test_a_source_with_zero_points(shop, bits):
    save_gptq("qwen2", bits=bits)
    check_export(shop, "model.dtype=float32")


def test_metas_files_become_a_llama(shop):
    model = tiny.make("llama", num_key_value_heads=2)
    tiny.save_as_meta(model, shop.folder / "model", files=2)
    check_export(shop)
    check_export(shop, "quantize=int4")


def test_only_our_own_folder_is_replaced(shop, llama):
    shop.build("output=exported")
    shop.build(*EXPORT)
    assert not Path("exported/engine.json").exists()


def test_a_quantized_head_is_named_for_vllm(shop, llama):
    shop.build(*EXPORT, "quantize=int8", "quantize.head=true")
    config = json.loads(Path("exported/config.json").read_text())["quantization_config"]
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]
    assert config["ignore"] == []


def test_qwen1_becomes_a_qwen2(shop):
    model = tiny.make("qwen2", num_key_value_heads=6, use_sliding_window=False)
    tiny.save_as_qwen1(model, shop.folder / "model", seq_length=128)
    check_export(shop)
    assert tiny.load("exported").config.max_position_embeddings == 128


def test_baichuan_with_rope_becomes_a_llama(shop):
    model = tiny.make("llama", num_key_value_heads=6)
    tiny.save_as_baichuan(model, shop.folder / "model", "BaiChuanForCausalLM")
    check_export(shop, "model.overrides.norm_head=true")
    assert "ALiBi cannot be" in shop.refusal(*EXPORT, "model.overrides.position_embedding=alibi")
