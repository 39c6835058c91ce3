"""Gated DeltaNet, latent attention and wide heads on a GPU: real shapes, and whole engines."""

import pytest
import test_attention_kernels
import tiny
import torch
from harness import assert_matches
from test_mixer_kernels import (
    SPANS,
    check_delta_rule,
    check_latent_attention,
    delta_rule_case,
    latent_case,
)
from test_mixers import assert_greedy, record_steps
from test_runtime import GREEDY, prompts

from shardwright import Engine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LONG = [*SPANS[:3], (1, 700), *SPANS[3:], (600, 0), (300, 450)]
# Naming an absent card leaves the compiling to the first load.
UNTUNED = ("gpu=t4", "limits.max_batch_size=2")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_delta_rule_of_qwen35_27b(dtype):
    check_delta_rule(*delta_rule_case(LONG, dtype, 16, 48, 128, 128))


@pytest.mark.parametrize(
    ("heads", "cache"), [(16, ""), (16, "fp8"), (16, "int8"), (8, ""), (128, "")]
)
def test_latent_attention_of_deepseek_v3(heads, cache):
    spans = [*LONG, (1030, 3100), (5, 9), (1500, 0)]  # the long ones are expanded
    check_latent_attention(*latent_case(spans, torch.bfloat16, heads, 128, 64, 512, cache, 65))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "extras"),
    [
        (24, 4, 256, "norms offset partial gate"),
        (32, 4, 512, "norms shared-v"),
        (32, 4, 512, "fp8 norms shared-v"),
        (64, 8, 64, "window sinks"),
    ],
)
def test_attention_of_recent_models(heads, kv_heads, size, extras):
    test_attention_kernels.test_attention(LONG, torch.bfloat16, heads, kv_heads, size, extras)


def load_with_graphs(folder, **options):
    engine = Engine.load(folder, device="cuda", **options)
    assert engine._replicas._executor._worker._graphs, "a capture fails if a step waits on the host"
    return engine


@pytest.mark.parametrize("family", ["deepseek-v3", "gemma4"])
def test_float32_is_transformers(shop, family):
    model = tiny.save(family, shop.folder / "model")
    with load_with_graphs(shop.build(*UNTUNED).engine, cache_pages=16) as engine:
        assert_matches(engine, model)


def test_states_under_preemption_chunking_reused_slots_and_a_shared_prefix(shop, monkeypatch):
    model = tiny.save("qwen3.5", shop.folder / "model")
    folder = shop.build(*UNTUNED, "limits.max_seq_len=192", "limits.max_batch_tokens=48").engine
    asked = prompts(60, 50, 1, 110)
    with load_with_graphs(folder, cache_pages=5) as engine:
        steps = record_steps(engine, monkeypatch)
        answers = engine.generate(asked, max_tokens=80, **GREEDY)
        assert sum(len(step.new_requests) for step in steps) > len(asked), "none was preempted"
        steps.clear()
        answers += engine.generate(asked[-1:], max_tokens=8, **GREEDY)
        assert steps[0].tokens[1, 0] == 64, "the prefix was not shared"
    for prompt, answer in zip(asked + asked[-1:], answers, strict=True):
        assert_greedy(model, prompt, answer)
