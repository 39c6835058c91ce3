"""The other tools' ways to do the same job: `python peers.py ROUTE SOURCE TARGET ...`."""

import json
import sys
from pathlib import Path


def transformers_split(source, target):
    """Load the model in float16, split it for two ranks and save them."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    state = AutoModelForCausalLM.from_pretrained(source, dtype="float16").state_dict()
    Path(target).mkdir()
    for rank in range(2):
        own = {
            name: tensor.chunk(2, int("o_proj" in name or "down_proj" in name))[rank].contiguous()
            if tensor.ndim == 2
            else tensor
            for name, tensor in state.items()
        }
        save_file(own, f"{target}/rank-{rank}.safetensors")


def oneshot(source, target, scheme):
    import llmcompressor
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    llmcompressor.oneshot(
        model=model,
        recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]),
    )
    model.save_pretrained(target)


def model_free(source, target, scheme):
    from llmcompressor import model_free_ptq

    model_free_ptq(
        source,
        target,
        scheme,
        ignore=["lm_head", "model.embed_tokens"],
        max_workers=2,
        device="cpu",
    )


def calibrate(source, target, method, windows):
    """Symmetric int4 in groups of 64, in float32. `windows` is a JSON file of token ids."""
    import datasets
    import llmcompressor
    from llmcompressor.modifiers.awq import AWQModifier
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import AutoModelForCausalLM

    ids = json.loads(Path(windows).read_text())
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 64}
    recipe = {"gptq": GPTQModifier, "awq": AWQModifier}[method](
        config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    rows = {"input_ids": ids, "attention_mask": [[1] * len(window) for window in ids]}
    llmcompressor.oneshot(
        model=model,
        dataset=datasets.Dataset.from_dict(rows),
        recipe=recipe,
        num_calibration_samples=len(ids),
        max_seq_length=len(ids[0]),
    )
    model.save_pretrained(target)


if __name__ == "__main__":
    route, *arguments = sys.argv[1:]
    routes = {"transformers": transformers_split, "oneshot": oneshot, "model_free": model_free}
    (routes | {"calibrate": calibrate})[route](*arguments)
