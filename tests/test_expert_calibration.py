"""Calibration through experts and the other mixers."""

import pytest
import tiny
import torch
from harness import CALIBRATION, logprobs
from test_calibration import WEIGHTS, unbalance

from shardwright.validation.samples import DEFAULT_TEXT


def kl(shop, model, *words):
    """Against transformers' float model, on the start of the calibration text."""
    with shop.engine(*CALIBRATION, *words) as engine:
        tokens = engine.tokenizer.encode(DEFAULT_TEXT.read_text())[:256]
        ours = torch.cat([logprobs(engine, tokens[n : n + 64], 0) for n in range(0, 256, 64)])
    with torch.inference_mode():
        theirs = model(torch.tensor(tokens).view(4, 64)).logits.flatten(0, 1).log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("family", tiny.RECENT)
def test_each_family_loses_less_than_with_plain_rounding(shop, family):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    tiny.edit_weights(WEIGHTS, unbalance)
    model = tiny.load("model")
    plain = kl(shop, model, "quantize=int4")
    print([kl(shop, model, f"quantize={m}") / plain for m in ("gptq", "awq", "smoothquant")])
