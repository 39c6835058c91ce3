"""`plan`, and the same check at the start of a run."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import CALIBRATION

from shardwright import ShardwrightError
from shardwright.cli import plan
from shardwright.system import hardware

QWEN_72B = (
    "model.config={model_type: qwen, hidden_size: 8192, intermediate_size: 49152, "
    "vocab_size: 152064, num_hidden_layers: 80, num_attention_heads: 64, seq_length: 32768}"
)


@pytest.fixture
def planned(shop, capsys, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))

    def run(*words):
        try:
            plan.main([*words, "--json", "store=store", "device=cpu"])
        except ShardwrightError:
            assert not (result := json.loads(capsys.readouterr().out))["fits"]
            return result
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "recipe", ["codellama-34b-2xa6000", "qwen2.5-7b-8xh20", "llama-70b-long-4xa100"]
)
def test_the_ready_recipes_fit(planned, recipe):
    result = planned(recipe, "until=build")
    assert result["fits"]
    assert sum(result["gpu_bytes"].values()) <= result["gpu_budget_bytes"]
    assert "long" not in recipe or result["cache_tokens"] >= 4 * (98_000 + 4096)


@pytest.mark.parametrize(
    ("recipe", "parameters", "billions_active"),
    [
        ("qwen3.5-27b-h100", 26_895_998_464, 27),
        ("gpt-oss-120b-h100", 116_829_156_672, 6),
        ("deepseek-v3-8xh200", 671_026_404_352, 38),
    ],
)
def test_the_recipes_for_experts_and_hybrids(planned, recipe, parameters, billions_active):
    result = planned(recipe, "until=build")
    assert (result["fits"], result["parameters"]) == (True, parameters)
    assert round(result["active_parameters"] / 1e9) == billions_active
    assert sum(result["gpu_bytes"].values()) <= result["gpu_budget_bytes"]
    # 48 layers of 48 heads, each with a float32 state of 128 x 128, for each of 32 requests
    states = 32 * 48 * 48 * 128 * 128 * 4 if recipe.startswith("qwen") else 0
    assert (result["state_slots"] >= 32) == bool(states)
    assert states <= result["gpu_bytes"].get("recurrent_state", 0) <= 2.2 * states


def test_qwen_72b_on_two_a6000s(planned):
    words = (QWEN_72B, "model.dtype=float16", "gpu=a6000", "parallel.tp=2", "until=build")
    result = planned(*words)
    assert (result["fits"], result["parameters"]) == (False, 72_287_920_128)
    assert "GB more memory than a6000" in result["problems"][0]
    assert result["alternatives"] == ["quantize=int4", "parallel.tp=4"]
    assert planned(*words, "quantize=int4")["fits"]


@pytest.mark.parametrize("method", ["none", "int8", "int4", "fp8", "gptq", "smoothquant"])
def test_the_planned_disk_is_what_is_written(planned, shop, llama, method):
    words = (f"quantize={method}", "parallel.tp=4", *CALIBRATION)
    expected = planned("model.source=model", "until=build", *words)["disk_bytes"]
    shop.build(*words)
    written = [*Path("store").rglob("*.safetensors"), *Path("store").rglob("*tokenizer/*")]
    assert sum(path.stat().st_size for path in written) == pytest.approx(expected, rel=0.02)


def test_a_budget_that_is_too_small_names_the_least(shop, llama):
    least = re.search(r"memory\.host=\d+MB", shop.refusal("memory.host=10MB", "parallel.tp=2"))[0]
    assert not Path("store").exists()
    assert shop.run(least, "parallel.tp=2").status == "ok"


def test_a_disk_that_is_too_small(shop, llama, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "of disk" in shop.refusal()


def test_a_gpu_that_is_partly_in_use(planned, monkeypatch):
    card = hardware.Gpu("some card", 80 * 10**9, (9, 0), 1e12)
    monkeypatch.setattr(hardware, "target_gpu", lambda *_: card)
    words = ("qwen2.5-7b-8xh20", "gpu=local", "until=build")
    budgets = []
    for free in (80e9, 60e9, 5e9):
        monkeypatch.setattr(hardware, "free_for_each", lambda ranks, free=free: int(free))
        budgets.append(planned(*words))
        assert budgets[-1]["gpu_budget_bytes"] < free
    whole, part, little = budgets
    assert whole["cache_tokens"] > part["cache_tokens"]
    assert (part["fits"], little["fits"]) == (True, False)
