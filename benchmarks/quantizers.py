"""Quantize a model with another tool: `python quantizers.py SCHEME SOURCE TARGET`.

TARGET/quantized is what the tool saves. TARGET/floats is a float32 model with the weights that the
tool's own code dequantizes.
"""

import copy
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = Path(__file__).parents[1] / "shardwright/validation/default.txt"
LLM_COMPRESSOR = ("FP8_BLOCK", "FP8", "NVFP4A16", "MXFP4A16")
SCHEMES = (*LLM_COMPRESSOR, "desc_act", "modelopt-FP8", "modelopt-NVFP4", "modelopt-mixed")


def llm_compressor(scheme, model, ids, target):
    import datasets
    import llmcompressor
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    rows = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    data = {"dataset": datasets.Dataset.from_dict(rows), "num_calibration_samples": len(ids)}
    llmcompressor.oneshot(model=model, recipe=recipe, **(data if scheme == "FP8" else {}))
    floats = {
        name: forward_quantize(module, module.weight, "weight", module.quantization_scheme.weights)
        for name, module in model.named_modules()
        if hasattr(module, "weight_scale")
    }
    model.save_pretrained(target)
    return floats


def modelopt(scheme, model, ids, target):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG if "NVFP4" in scheme else mtq.FP8_DEFAULT_CFG)
    if scheme == "modelopt-mixed":  # as NVIDIA's Qwen3.6: FP8 attention, and 4-bit MLPs
        fp4 = next(
            entry["cfg"]
            for entry in mtq.NVFP4_DEFAULT_CFG["quant_cfg"]
            if entry["quantizer_name"] == "*weight_quantizer"
        )
        config["quant_cfg"] += [
            {"quantizer_name": "*mlp*weight_quantizer", "cfg": fp4},
            {"quantizer_name": "*mlp*input_quantizer", "enable": False},
        ]
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, config, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=target)
    tensors, floats = load_file(target / "model.safetensors"), {}
    for module in (n.removesuffix(".weight_scale") for n in tensors if n.endswith(".weight_scale")):
        weight, scale = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
        if weight.dtype != torch.uint8:
            floats[module] = from_quantized_weight(weight, scale, "fp8", torch.float32)
            continue
        packed = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
        double_scale = tensors[f"{module}.weight_scale_2"]
        floats[module] = packed.dequantize(
            scale=scale, double_scale=double_scale, block_sizes={-1: 16}
        )
    return floats


def gptqmodel(source, ids, target):
    os.cpu_count = lambda: 4  # it refuses to start with two cores
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=64, desc_act=True, sym=False, device="cpu")
    model = GPTQModel.load(source, config)
    model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids.tolist()])
    model.save(str(target))
    loaded = GPTQModel.load(str(target), backend=BACKEND.TORCH, device="cpu", dtype="float16").model
    saved, floats = load_file(target / "model.safetensors"), {}
    for name, module in loaded.named_modules():
        if hasattr(module, "qweight"):
            module.scales = saved[f"{name}.scales"].float()  # on a CPU it loads them as bfloat16
            floats[name] = module.dequantize_weight().T.float().contiguous()
    return floats


@torch.no_grad()
def main(scheme, source, target):
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :256]
    if scheme == "desc_act":
        floats = gptqmodel(source, ids, Path(target, "quantized"))
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        tool = modelopt if scheme.startswith("modelopt") else llm_compressor
        floats = tool(scheme, model, ids, Path(target, "quantized"))
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    for name, weight in floats.items():
        model.get_submodule(name).weight.data = weight
    model.save_pretrained(Path(target, "floats"))
    tokenizer.save_pretrained(Path(target, "quantized"))


if __name__ == "__main__":
    main(*sys.argv[1:])
