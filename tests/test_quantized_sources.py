"""Checkpoints that are already quantized, with the compressed-tensors library as the reference."""

import json
import shutil
from pathlib import Path

import compressed_tensors.quantization as ct
import pytest
import tiny
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams
from harness import assert_close_when_rounded, assert_matches, weights_of
from safetensors.torch import load_file

from shardwright import Engine

MODEL, WEIGHTS = Path("model"), Path("model/model.safetensors")
VALIDATE = ("until=validate", "validate.window=40", "validate.max_length=128")
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
PER_TOKEN = {"strategy": "token", "dynamic": True}


def compress(family, weights, inputs=None, ignore=("lm_head",), dtype=torch.float32):
    """Save the library's own output, and load it back with transformers."""
    model = tiny.make(family).to(dtype)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore))
    ct.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.view(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data, module.weight_zero_point.data = scale, zero
            module.quantization_status = ct.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(MODEL)
    compressor.update_config(MODEL)
    return tiny.load(MODEL)


@pytest.mark.parametrize(
    ("family", "weights", "ignore"),
    [
        ("llama", INT4, ["lm_head"]),
        ("qwen2", INT4 | {"symmetric": False}, ["lm_head", "re:.*0.mlp.down_proj"]),
        ("phi3", INT4 | {"symmetric": False}, ["lm_head"]),
        ("llama", {"num_bits": 8, "strategy": "channel"}, []),
        ("llama", INT4 | {"num_bits": 8, "symmetric": False}, ["lm_head"]),
        ("llama", {"num_bits": 4, "strategy": "tensor"}, ["lm_head"]),
    ],
)
def test_compressed_weights(shop, family, weights, ignore):
    model = compress(family, weights, ignore=ignore)
    for tp in (1, 6):
        with shop.engine(f"parallel.tp={tp}", "until=validate", "validate.window=40") as engine:
            assert_matches(engine, model)
    assert load_file("engine/rank-0/layer-001.safetensors")["up.weight"].element_size() == 1


@pytest.mark.parametrize("kind", ["int", "float"])
def test_compressed_weights_and_activations(shop, kind):
    model = compress("llama", {"type": kind, "strategy": "channel"}, PER_TOKEN | {"type": kind})
    with shop.engine() as engine:
        assert engine.manifest.scheme.quantizes_activations
        assert_close_when_rounded(engine, model)


def replace_matrices(family, packed, **config):
    """Save a model with `packed(matrix)` for each matrix, which also changes it in place."""
    model = tiny.make(family)
    tensors = model.state_dict()
    for name in [n for n in tensors if tensors[n].ndim == 2 and (".h." in n or ".layers." in n)]:
        matrix = tensors.pop(name)
        parts = packed(matrix.T if family == "gpt2" else matrix)
        tensors |= {name.replace("weight", end): part for end, part in parts.items()}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tiny.write(MODEL, model.config.to_dict() | {"quantization_config": config}, tensors)
    return model


def save_gptq(family, bits=4, group_size=32, sym=False, checkpoint_format="gptq", order=None):
    """`order(columns)` scatters the groups, as desc_act does."""
    half = 1 << bits - 1

    def packed(matrix):
        size = group_size if group_size > 0 else matrix.shape[1]
        shape = (len(matrix), matrix.shape[1] // size)
        values = torch.randint(-half, half, (*shape, size), dtype=torch.int8)
        zeros = torch.randint(-2, 3, shape, dtype=torch.int8) * (not sym)
        scales = ((torch.rand(shape) + 1) * 0.1 / half).half()
        groups = (order or torch.arange)(matrix.shape[1]) // size
        matrix.copy_((values.flatten(1).float() - zeros[:, groups]) * scales[:, groups])
        stored_zeros = zeros - int(checkpoint_format == "gptq")
        return {
            "qweight": pack_to_int32(values.flatten(1), bits).T,
            "qzeros": pack_to_int32(stored_zeros.T.contiguous(), bits),
            "scales": scales.T,
            "g_idx": groups.int(),
        }

    given = {"bits": bits, "group_size": group_size, "checkpoint_format": checkpoint_format}
    return replace_matrices(
        family, packed, quant_method="gptq", sym=sym, desc_act=bool(order), **given
    )


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("llama", {"sym": True}),
        ("gpt2", {}),
        ("falcon-grouped", {"bits": 8}),
        ("qwen2", {"group_size": -1, "checkpoint_format": "gptq_v2"}),
    ],
)
def test_gptq(shop, family, form):
    model = save_gptq(family, **form)
    words = ("model.dtype=float32", "parallel.tp=3", "until=validate", "validate.window=40")
    with shop.engine(*words) as engine:
        assert engine.manifest.scheme.distinct_formats[0].zero_point != form.get("sym", False)
        assert_matches(engine, model)


def test_gptq_with_settings_by_module(shop):
    eight = save_gptq("llama", bits=8, group_size=16)
    wide = {name: one.clone() for name, one in load_file(WEIGHTS).items() if "down_proj" in name}
    shutil.rmtree(MODEL)
    model = save_gptq("llama")
    tiny.edit_weights(WEIGHTS, lambda old: old | wide)
    model.load_state_dict(
        {k: v for k, v in eight.state_dict().items() if "down" in k}, strict=False
    )
    dynamic = {r"+:.*\.down_proj": {"bits": 8, "group_size": 16}}
    config = {"quant_method": "gptq", "group_size": 32, "sym": False, "dynamic": dynamic}
    tiny.edit_json(MODEL / "config.json", quantization_config=config)
    with shop.engine("model.dtype=float32", "parallel.tp=2", *VALIDATE) as engine:
        assert engine.manifest.scheme.method == "int4+int8"
        assert_matches(engine, model)


def shuffled(columns):
    """Matrices that read the same input get the same order, as they do from GPTQ."""
    return torch.randperm(columns, generator=torch.Generator().manual_seed(columns))


@pytest.mark.parametrize(
    ("family", "form"),
    [("llama", {"sym": True}), ("gpt2", {"group_size": 96}), ("gemma3", {"bits": 8})],
)
def test_gptq_in_activation_order(shop, family, form):
    model = save_gptq(family, order=shuffled, **form)
    for tp, words in ((1, ()), (2, VALIDATE), (3, ())):
        with shop.engine("model.dtype=float32", f"parallel.tp={tp}", *words) as engine:
            assert len(engine.manifest.scheme.formats) == 8
            assert_matches(engine, model)


def test_stacked_matrices_in_different_orders_become_floats(shop):
    model = save_gptq("llama", order=torch.randperm)
    record = shop.build("model.dtype=float32", "parallel.tp=2")
    assert "Dequantized 10 matrices" in record.metrics("convert")["notes"][0]
    with Engine.load(record.engine) as engine:
        assert_matches(engine, model)


def test_awq(shop):
    def packed(matrix):
        rows, columns = matrix.shape
        words = {"qweight": columns, "qzeros": columns // 32}
        parts = {n: torch.randint(2**32, (k, rows // 8)).int() for n, k in words.items()}
        return parts | {"scales": (torch.rand(columns // 32, rows) + 1) / 100}

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    model = replace_matrices("qwen2", packed, **config)
    converter = AutoAWQConverter(group_size=32)
    described = converter.update_config(None).model_dump(mode="json")
    tiny.write(
        Path("converted"),
        model.config.to_dict() | {"quantization_config": described},
        converter.process(load_file(WEIGHTS)),
    )
    with shop.engine("parallel.tp=2") as engine:
        assert_matches(engine, tiny.load("converted"))


def test_what_cannot_be_kept_exact_is_refused(shop):
    save_gptq("llama")
    assert "Set model.dtype=float16" in shop.refusal("model.dtype=bfloat16")
    module = "model.layers.1.mlp.down_proj"
    tiny.edit_weights(WEIGHTS, lambda old: old | {f"{module}.bias": torch.zeros(96)})
    shop.build()
    tiny.edit_weights(WEIGHTS, lambda old: old[f"{module}.bias"].fill_(1))
    assert "down_proj.bias, which its config has no place for" in shop.refusal()
    tiny.edit_weights(WEIGHTS, lambda old: old[f"{module}.g_idx"][0].fill_(9))
    tiny.edit_weights(WEIGHTS, lambda old: old[f"{module}.bias"].fill_(0))
    assert "The g_idx of layers.1.mlp.down_proj.weight does not fit" in shop.refusal()
    fp6 = {"weights": {"type": "float", "num_bits": 6}}
    compressed = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    for config, cause in [
        ({"quant_method": "gptq", "bits": 3}, "3-bit gptq"),
        ({"quant_method": "gptq", "group_size": 16}, "the config gives (96, 6)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv layout"),
        ({"quant_method": "bitsandbytes"}, "(bitsandbytes)"),
        (compressed | {"config_groups": {"all": fp6}}, "weights: float6"),
        (compressed | {"transform_config": {"hadamard": 1}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 as e5m2"),
        (None, "quantize_config.json"),
    ]:
        tiny.edit_json(MODEL / "config.json", quantization_config=config)
        assert cause in shop.refusal()


@pytest.mark.parametrize("bits", [4, 8])
def test_gptqs_first_format_with_zero_points_of_0(shop, bits):
    """GPTQModel subtracts a word of ones, so a 0 borrows from its neighbour."""
    save_gptq("llama", bits=bits, checkpoint_format="gptq_v2")

    def zero_first_points(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] &= -(1 << bits)

    def subtract_ones(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] -= 0x11111111 if bits == 4 else 0x01010101

    tiny.edit_weights(WEIGHTS, zero_first_points)
    expected = weights_of(shop.build("model.dtype=float32", "parallel.tp=3").engine)
    tiny.edit_weights(WEIGHTS, subtract_ones)
    given = json.loads((MODEL / "config.json").read_text())["quantization_config"]
    tiny.edit_json(MODEL / "config.json", quantization_config=given | {"checkpoint_format": "gptq"})
    assert weights_of(shop.build("model.dtype=float32", "parallel.tp=3").engine) == expected


def test_compressed_tensors_other_spellings(shop):
    compress("llama", {"strategy": "channel"})
    expected, path = weights_of(shop.build().engine), MODEL / "config.json"
    given = json.loads(path.read_text())["quantization_config"]
    dense = {"format": "dense", "sparsity_structure": "2:4"}
    for spelling in (
        {"quantization_config": given | {"sparsity_config": dense}},
        {"compression_config": given},
        {"compression_config": {"quantization_config": given, "sparsity_config": dense}},
    ):
        tiny.edit_json(path, drop=["quantization_config"], **spelling)
        assert weights_of(shop.build().engine) == expected
    sparse = given | {"sparsity_config": {"format": "sparse-24-bitmask"}}
    tiny.edit_json(path, quantization_config=sparse)
    assert "sparse-24-bitmask" in shop.refusal()
