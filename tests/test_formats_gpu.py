"""What desc_act and calibrated FP4 do on a GPU outside the kernels."""

import pytest
import tiny
import torch
from harness import CALIBRATION
from test_gpu import UNTUNED, save_wide

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

VALIDATE = (*UNTUNED, "until=validate", "validate.window=64", "validate.max_length=128")


def test_gptq_in_activation_order(shop):
    save_wide("llama", shop.folder)

    def scatter(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            (rows, columns), module = tensors.pop(name).shape, name.removesuffix(".weight")
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
            tensors[f"{module}.qweight"] = torch.randint(2**32, (columns // 8, rows)).int()
            tensors[f"{module}.qzeros"] = torch.full((columns // 128, rows // 8), 0x76767676).int()
            tensors[f"{module}.scales"] = (torch.rand(columns // 128, rows) / 50).bfloat16()
            tensors[f"{module}.g_idx"] = order.int() // 128

    tiny.edit_weights(shop.folder / "model/model.safetensors", scatter)
    config = {"quant_method": "gptq", "group_size": 128, "desc_act": True, "sym": False}
    tiny.edit_json(shop.folder / "model/config.json", quantization_config=config)
    assert shop.build(*VALIDATE).metrics("validate")["closest_share"] < 1


def test_calibrated_nvfp4_loses_less_than_plain_rounding(shop):
    save_wide("llama", shop.folder)
    plain, fitted = (
        shop.build("quantize=nvfp4", *words, *VALIDATE).metrics("validate")["kl"]
        for words in ((), CALIBRATION)
    )
    assert fitted < 0.8 * plain
