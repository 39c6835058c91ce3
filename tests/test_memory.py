"""Resident memory of real processes: flat in the model's size, and at or below the plan."""

import json
import subprocess
import sys
from pathlib import Path

import tiny

RANDOM_CHECKPOINT = Path(__file__).parent.parent / "benchmarks/random_checkpoint.py"
MB = 1_000_000


def peaks(real, *words):
    """Of each stage's process tree. No stage may be above its plan."""
    planned = real.command("plan", *words, "--json")
    assert planned.returncode == 0, planned.stderr
    done = real.command(*words)
    assert done.returncode == 0, done.stderr
    stages = real.last_result()["stages"]
    measured = {name: one["peak_rss_bytes"] for name, one in stages.items()}
    limits = json.loads(planned.stdout)["stage_host_bytes"]
    assert not {name: peak for name, peak in measured.items() if peak > limits[name]}, limits
    return measured


def build_peak(real, layers, hidden):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "vocab_size": 2048,
    }
    source, settings = f"m{layers}x{hidden}", [f"--set={key}={n}" for key, n in sizes.items()]
    subprocess.run(
        [sys.executable, RANDOM_CHECKPOINT, "llama-2-7b", source, "--sparse", *settings], check=True
    )
    words = ("quantize=int4", "parallel.tp=2", "until=build", "device=cpu")
    return max(peaks(real, f"model.source={source}", *words).values())


def test_a_build_is_flat_in_layers_and_in_matrices(real):
    """The sources are 35 MB, 280 MB, and 470 MB with matrices of 100 MB."""
    small = build_peak(real, layers=1, hidden=1024)
    assert build_peak(real, layers=10, hidden=1024) < small + 20 * MB
    assert build_peak(real, layers=1, hidden=4096) < small + 20 * MB


def test_validate_on_a_long_window_keeps_its_budget(real):
    """Whole score matrices would take 3 GB each."""
    tiny.save("gemma2", real.folder / "model", max_position_embeddings=8192)
    words = ("model.source=model", "until=validate", "device=cpu", "validate.window=8192")
    assert peaks(real, *words, "memory.host=1GB")["validate"] < 1000 * MB
    assert real.last_result()["stages"]["validate"]["metrics"]["tokens"] == 8192


def test_a_window_that_cannot_fit_is_refused(shop):
    """transformers has no way to run ALiBi without whole score matrices."""
    tiny.save("bloom", shop.folder / "model", seq_length=8192)
    words = ("until=validate", "validate.window=8192", "memory.host=2GB", "device=cpu")
    assert "lower validate.window" in shop.refusal(*words)
