"""Calibration through experts and the other mixers."""

import weakref
from pathlib import Path

import pytest
import tiny
import torch
from harness import CALIBRATION, logprobs, weights_of
from test_calibration import WEIGHTS

from shardwright import ShardwrightError
from shardwright.calibration.forward import Forward
from shardwright.calibration.layers import Calibrator
from shardwright.planning import calibration
from shardwright.validation.samples import DEFAULT_TEXT


def unbalance(tensors):
    """As in trained models, a few channels are much more active than the rest."""
    for name, tensor in tensors.items():
        if name.endswith("layernorm.weight"):
            tensor /= 2
            tensor[::16] += 3


def kl(shop, model, *words):
    """Against transformers' float model, on the start of the calibration text."""
    with shop.engine(*CALIBRATION, *words) as engine:
        tokens = engine.tokenizer.encode(DEFAULT_TEXT.read_text())[:256]
        ours = torch.cat([logprobs(engine, tokens[n : n + 64], 0) for n in range(0, 256, 64)])
    with torch.inference_mode():
        theirs = model(torch.tensor(tokens).view(4, 64)).logits.flatten(0, 1).log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize(
    "family", ["granite-moe", "gpt-oss", "glm4-moe", "qwen3.5-moe", "deepseek-v3", "gemma4-moe"]
)
def test_each_family_loses_less_than_with_plain_rounding(shop, family):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    tiny.edit_weights(WEIGHTS, unbalance)
    model = tiny.load("model")
    plain = kl(shop, model, "quantize=int4")
    assert kl(shop, model, "quantize=gptq", "parallel.tp=2") < 0.6 * plain
    assert kl(shop, model, "quantize=smoothquant") < 0.2 * plain


@pytest.mark.parametrize(
    ("family", "method"), [("qwen3.5-moe", "smoothquant"), ("gemma4-moe", "gptq")]
)
def test_calibrated_experts_pass_validation(shop, family, method):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    checked = ("until=validate", "validate.window=64", "validate.max_length=128")
    record = shop.build(f"quantize={method}", *CALIBRATION, *checked, "parallel.tp=2")
    assert record.metrics("validate")["closest_share"] < 1


@pytest.mark.parametrize(("family", "method"), [("qwen2-moe", "awq"), ("gpt-oss", "gptq")])
def test_resuming_and_spilling_change_no_byte(shop, family, method, monkeypatch):
    tiny.save(family, shop.folder / "model", True, torch.bfloat16, num_hidden_layers=3)
    words = (f"quantize={method}", *CALIBRATION)
    expected, write = weights_of(shop.build(*words).engine), Calibrator.write_layer

    def interrupted(self, path, layer):
        if layer == 2 and not Path("went-on").exists():
            raise ShardwrightError("interrupted")
        return write(self, path, layer)

    monkeypatch.setattr(Calibrator, "write_layer", interrupted)
    monkeypatch.setattr(calibration, "spills", lambda *_: True)
    assert "interrupted" in shop.refusal(*words, "store=other", "output=other-engine")
    Path("went-on").touch()
    assert weights_of(shop.build(*words, "store=other").engine) == expected


@pytest.mark.parametrize("method", ["gptq", "smoothquant"])
def test_an_expert_that_gets_no_tokens(shop, method):
    tiny.save("glm4-moe", shop.folder / "model", tokenizer=True)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors[name][7].fill_(-9))
    record = shop.build(f"quantize={method}", *CALIBRATION, "pipeline=export", "until=null")
    assert record.metrics("quantize")["remarks"] == {
        f"layer-001.expert_{matrix}.weight": "experts [7]: no tokens, so fitted to a sample of all"
        for matrix in ("gate", "up", "down")
    }
    if method == "gptq":  # it still computes what it did, should a token ever choose it
        x, outputs = torch.randn(200, 96), []
        for model in (tiny.load("model"), tiny.load("engine")):
            layer, only = model.model.layers[1], torch.full((200, 1), 7)
            outputs.append(layer.mlp.experts(layer.post_attention_layernorm(x), only, only / 7))
        assert (outputs[1] - outputs[0]).norm() < 0.25 * outputs[0].norm()


def test_one_expert_is_in_memory_at_a_time(shop, monkeypatch):
    tiny.save("qwen3-moe", shop.folder / "model", tokenizer=True)
    load, alive, most = Forward._join, weakref.WeakSet(), []

    def watched(self, tensors, *rest):
        joined = load(self, tensors, *rest)
        if tensors[0].experts:
            alive.add(joined.untyped_storage())
            most.append(sum(storage.nbytes() for storage in alive))
        return joined

    monkeypatch.setattr(Forward, "_join", watched)
    shop.build("quantize=gptq", *CALIBRATION)
    assert 0 < max(most) <= 2 * (4 * 3 * 32 * 96)  # the last is dropped once the next is read


@pytest.mark.parametrize("ignored", ["*.expert_*", "*.expert_down", "*.expert_up"])
def test_leaving_matrices_out(shop, ignored):
    model = tiny.save("qwen2-moe", shop.folder / "model", tokenizer=True)
    words = ("quantize=awq", f'quantize.ignore=["{ignored}"]')
    assert kl(shop, model, *words) < kl(shop, model, "quantize=int4")
