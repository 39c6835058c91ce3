"""Sources in FP8 and FP4. The weights are those that the writing tool's own code dequantizes."""

import json
from pathlib import Path

import compressed_tensors.quantization as ct
import pytest
import tiny
import torch
import torch.nn.functional as F
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from harness import CALIBRATION, assert_matches, weights_of
from safetensors.torch import load_file
from test_quantized_sources import VALIDATE
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwright.checkpoints.quantized_scheme import described_scheme
from shardwright.engines.folder import read_manifest
from shardwright.models.config import Corrections, load_config, read_model

MODEL, WEIGHTS = Path("model"), Path("model/model.safetensors")
WIDE = {"intermediate_size": 288}  # two blocks and a partial one


def compress(family, schemes, ignore=("lm_head",), **changes):
    """Save with compressed-tensors' presets, by target. Returns a float model of those weights."""
    model, expected = tiny.make(family, **changes), tiny.make(family, **changes)
    groups = {name: ct.preset_name_to_scheme(name, targets) for name, targets in schemes.items()}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=ignore))
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        weight, args = module.weight.data, module.quantization_scheme.weights
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data = global_scale
        size = {"tensor": weight.shape, "block": args.block_structure}.get(args.strategy)
        size = size or (1, args.group_size or weight.shape[1])
        peaks = F.max_pool2d(weight.abs()[None], tuple(size), ceil_mode=True)
        peaks = peaks.view(module.weight_scale.shape)
        scale, zero = calculate_qparams(-peaks, peaks, args, global_scale=global_scale)
        module.weight_scale.data = scale
        module.quantization_status = ct.QuantizationStatus.FROZEN
        rounded = fake_quantize(weight, scale, zero, args, global_scale=global_scale)
        expected.get_submodule(name).weight.data = rounded
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(MODEL)
    compressor.update_config(MODEL)
    return expected


def rename(config, **suffixes):
    """The same tensors under another tool's names and config."""

    def renamed(name):
        module, _, suffix = name.rpartition(".")
        return f"{module}.{suffixes.get(suffix, suffix)}"

    tiny.edit_weights(WEIGHTS, lambda old: {renamed(name): one for name, one in old.items()})
    tiny.edit_json(MODEL / "config.json", quantization_config=config)


def assert_read_exactly(shop, model, method, sizes=(1, 2, 3)):
    for tp in sizes:
        with shop.engine(f"parallel.tp={tp}", *(VALIDATE if tp == sizes[-1] else ())) as engine:
            assert engine.manifest.scheme.method == method
            assert_matches(engine, model)
    planned = described_scheme(read_model(load_config(MODEL / "config.json"), Corrections()))
    assert planned == read_manifest(Path("engine")).scheme


@pytest.mark.parametrize(
    ("family", "preset", "method"),
    [
        ("llama", "FP8_BLOCK", "fp8-block"),
        ("phi3", "FP8_BLOCK", "fp8-block"),  # its blocks straddle q, k and v
        ("llama", "FP8", "fp8"),
        ("qwen2", "NVFP4", "nvfp4"),
        ("llama", "MXFP4A16", "mxfp4"),
    ],
)
def test_compressed_tensors(shop, family, preset, method):
    assert_read_exactly(shop, compress(family, {preset: ["Linear"]}, **WIDE), method)


def test_block_fp8_and_per_tensor_fp8_in_their_other_spellings(shop):
    compress("llama", {"FP8_BLOCK": ["Linear"]}, **WIDE)
    expected = weights_of(shop.build("model.dtype=bfloat16").engine)
    rename(
        {"quant_method": "fp8", "weight_block_size": [128, 128]}, weight_scale="weight_scale_inv"
    )

    def narrow(old):  # the scales, which outnumber the other matrices, stay float32
        wide = (name for name in old if old[name].dtype == torch.float32 and "scale" not in name)
        return old | {name: old[name].bfloat16() for name in wide}

    tiny.edit_weights(WEIGHTS, narrow)
    assert weights_of(shop.build().engine) == expected

    model = compress("llama", {"FP8": ["Linear"]})
    mistral = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    rename(mistral, weight_scale="weight_scale_inv", input_scale="activation_scale")
    assert_read_exactly(shop, model, "fp8", sizes=[2])


def test_a_mixed_scheme_with_a_head_and_kv_scales(shop):
    """Also as ModelOpt writes it: in hf_quant_config.json, with global scales that multiply."""
    targets = {"FP8": ["re:.*self_attn.*proj"], "NVFP4A16": ["re:.*mlp.*proj", "lm_head"]}
    model = compress("llama", targets, ignore=[])
    assert_read_exactly(shop, model, "fp8+nvfp4", sizes=[3])

    def as_modelopt(old):
        inverted = {name: 1 / old[name][0] for name in old if name.endswith("global_scale")}
        return old | inverted | {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1)}

    tiny.edit_weights(WEIGHTS, as_modelopt)
    rename(None, weight_packed="weight", weight_global_scale="weight_scale_2")
    layers = {
        name.removesuffix(".weight_scale"): {"quant_algo": "FP8" if "attn" in name else "NVFP4"}
        for name in load_file(WEIGHTS)
        if name.endswith(".weight_scale")
    }
    described = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (MODEL / "hf_quant_config.json").write_text(json.dumps(described))
    assert "scales of the KV cache" in shop.build().metrics("convert")["notes"][0]
    assert_read_exactly(shop, model, "fp8+nvfp4", sizes=[2])


def save_gpt_oss():
    model = tiny.make("gpt-oss")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    config = model.config.to_dict() | {
        "dtype": "float32",
        "quantization_config": {"quant_method": "mxfp4"},
    }
    tiny.write(MODEL, config, tensors)
    return model


def test_gpt_oss(shop):
    assert_read_exactly(shop, save_gpt_oss(), "mxfp4")
    experts = load_file("engine/rank-2/layer-001.safetensors")["expert_up.weight"]
    record = shop.build("quantize=int8", "parallel.tp=3", *VALIDATE)
    assert record.metrics("quantize")["notes"] == [
        "Converted q, k, v, out from float to int8.",
        "Kept expert_gate, expert_up, expert_down in mxfp4, as the source has them.",
    ]
    tensors = load_file("engine/rank-2/layer-001.safetensors")
    assert tensors["qkv.weight"].dtype == torch.int8
    assert torch.equal(tensors["expert_up.weight"], experts)


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_in_block_fp8(shop, stacked):
    """Blocks start anew in each expert."""
    model = tiny.make("qwen3-moe", moe_intermediate_size=48)
    model.save_pretrained(MODEL, save_original_format=not stacked)

    def quantize(tensors):
        for name in [name for name in tensors if "experts" in name]:
            weight = tensors[name]
            scales = F.max_pool2d(weight.abs().unsqueeze(-3), 32, ceil_mode=True).squeeze(-3) / 448
            spread = scales.repeat_interleave(32, -1).repeat_interleave(32, -2)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            packed[name] = (weight / spread).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = scales
            tensors[name] = packed[name].float() * spread

    packed = {}
    tiny.edit_weights(WEIGHTS, quantize)
    model = tiny.load(MODEL)
    model.to(torch.float64).to(torch.float32)  # no longer mapped from the file
    tiny.edit_weights(WEIGHTS, lambda old: old | packed)
    config = {"weight_block_size": [32, 32], "modules_to_not_convert": ["self_attn", "mlp.gate"]}
    tiny.edit_json(MODEL / "config.json", quantization_config=config | {"quant_method": "fp8"})
    assert_read_exactly(shop, model, "fp8-block")


@pytest.mark.parametrize(("preset", "method"), [("FP8_BLOCK", "int4"), ("NVFP4", "mxfp4")])
def test_converting_equals_quantizing_the_dequantized_model(shop, preset, method):
    compress("llama", {preset: ["Linear"]}, **WIDE).save_pretrained("floats")
    words = (f"quantize={method}", "parallel.tp=2")
    expected = weights_of(shop.build("model.source=floats", *words).engine)
    record = shop.build(*words, *VALIDATE)
    assert f" to {method}." in record.metrics("quantize")["notes"][0]
    assert weights_of(record.engine) == expected


def test_calibrating_a_quantized_source(shop):
    tiny.save("llama", MODEL, tokenizer=True)
    compress("llama", {"FP8_BLOCK": ["Linear"]}, **WIDE)
    words = ("quantize=nvfp4", 'quantize.ignore=["*.down"]', "until=validate", "validate.window=64")
    rounded = shop.build(*words, "validate.max_length=128").metrics("validate")
    record = shop.build(*words, *CALIBRATION, "validate.max_length=128")
    assert record.metrics("validate")["kl"] < 0.8 * rounded["kl"]
    assert "Kept down in fp8-block, as the source has them." in record.metrics("quantize")["notes"]


@pytest.mark.parametrize("words", [("quantize=fp8-block",), ("quantize=nvfp4", *CALIBRATION)])
def test_writing_experts(shop, words):
    tiny.save("qwen3-moe", MODEL, tokenizer=True, dtype=torch.bfloat16, moe_intermediate_size=48)
    expected = weights_of(shop.build(*words, "parallel.tp=2", *VALIDATE).engine)
    shop.build(*words, "pipeline=export", "until=null", "output=exported")
    assert weights_of(shop.build("model.source=exported", "parallel.tp=2").engine) == expected


def test_damaged_values_and_scales_are_refused(shop):
    compress("llama", {"FP8_BLOCK": ["Linear"]}, **WIDE)
    assert "backend=tensorrt does not run fp8-block" in shop.refusal("backend=tensorrt")
    name = "model.layers.1.mlp.up_proj.weight"
    tiny.edit_weights(WEIGHTS, lambda old: old[name].view(torch.uint8)[5, 5].fill_(0x7F))
    assert "up_proj.weight holds NaN" in shop.refusal()
    tiny.edit_weights(WEIGHTS, lambda old: old | {f"{name}_scale": torch.ones(2, 1)})
    assert "have the shape (2, 1), but the config gives (3, 1)" in shop.refusal()
