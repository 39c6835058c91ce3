"""validate passes a sound engine, and fails one with a single wrong tensor."""

import math
from pathlib import Path

import pytest
import tiny
import torch
from harness import CALIBRATION

from shardwright.engines import sharding
from shardwright.stages import benchmark, validate
from shardwright.validation.samples import DEFAULT_TEXT

SCHEMES = [
    "quantize=none",
    "quantize=int8",
    "quantize=int4",
    "quantize=fp8",
    "quantize=gptq",
    "quantize=awq",
    "quantize=smoothquant",
    "limits.kv_dtype=int8",
    "limits.kv_dtype=fp8",
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_wrong_tensor_fails(shop, llama, monkeypatch, scheme, dtype):
    words = (
        scheme,
        f"model.dtype={dtype}",
        "parallel.tp=2",
        "until=validate",
        "validate.window=96",
        *CALIBRATION,
    )
    assert shop.build(*words).stages["validate"].metrics["top1_agreement"] > 0.3
    write_part = sharding.write_part

    def write_wrongly(path, *arguments, **options):
        write_part(path, *arguments, **options)
        if path.parts[-2:] == ("rank-1", "layer-001.safetensors"):
            tiny.edit_weights(
                path, lambda old: old | {"down.weight": old["down.weight"].roll(1, 0)}
            )

    monkeypatch.setattr(sharding, "write_part", write_wrongly)
    assert "disagrees with transformers" in shop.refusal(*words, "force=shard", "output=wrong")
    assert not Path("wrong").exists()


def test_the_metrics_are_those_of_transformers(shop, llama):
    Path("text.txt").write_bytes(
        b"\xef\xbb\xbf" + DEFAULT_TEXT.read_bytes().replace(b"\n", b"\r\n")
    )
    words = (
        "quantize=int4",
        "until=validate",
        "validate.text=text.txt",
        "validate.window=50",
        "validate.windows=3",
    )
    metrics = shop.build(*words).stages["validate"].metrics
    with shop.engine(*words) as engine:
        windows = torch.tensor(engine.tokenizer.encode(DEFAULT_TEXT.read_text())[:150]).view(3, 50)
        ours = torch.stack(
            [torch.from_numpy(next(engine.logits(w.tolist()))) for w in windows]
        ).log_softmax(-1)
    theirs = llama(windows, labels=windows)
    kl = (
        torch.nn.functional.kl_div(
            ours, theirs.logits.log_softmax(-1), log_target=True, reduction="sum"
        )
        / 150
    )
    assert metrics["reference_perplexity"] == pytest.approx(math.exp(theirs.loss.item()), rel=1e-4)
    assert metrics["kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert metrics["top1_agreement"] == pytest.approx(
        (ours.argmax(-1) == theirs.logits.argmax(-1)).float().mean()
    )
    assert "validate.max_kl" in shop.refusal(
        *words, f"validate.max_kl={kl / 2:.6f}", "output=other"
    )
    Path("text.txt").write_text("Another text altogether.")
    assert shop.build(*words).stages["validate"].status == "ran"


def test_an_engine_that_does_not_fit_is_streamed(shop, llama, monkeypatch):
    monkeypatch.setattr(validate, "can_hold_probes", lambda *arguments: False)
    monkeypatch.setattr(benchmark, "engine_fits", lambda *arguments: False)
    stages = shop.build("until=null", "parallel.tp=2", "parallel.pp=2").stages
    assert stages["validate"].metrics["streamed"]
    assert stages["validate"].metrics["logit_error"] < 1e-4
    assert stages["benchmark"].status == "skipped"
    assert "does not fit" in stages["benchmark"].reason
