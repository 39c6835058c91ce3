"""Generation: batching, the paged cache, sampling, stopping and refusals."""

import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

from shardwright import Engine, Request, ShardwrightError
from shardwright.kernels import sampling

GREEDY = {"temperature": 0, "ignore_eos": True}


def prompts(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(tiny.VOCAB, size=length).tolist() for length in lengths]


def test_greedy_tokens_and_logprobs_are_transformers(shop, llama):
    asked = prompts(1, 5, 64, 65, 130, 17, 2, 3, 90, 4, 200)
    with shop.engine("limits.max_batch_tokens=48") as engine:
        answers = engine.generate(asked, max_tokens=10, **GREEDY)
    for prompt, answer in zip(asked, answers, strict=True):
        best = (
            llama(torch.tensor([prompt + answer.token_ids]))
            .logits[0, len(prompt) - 1 : -1]
            .log_softmax(-1)
            .max(-1)
        )
        assert (answer.token_ids, answer.finish_reason) == (best.indices.tolist(), "length")
        assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", ["parallel.tp=1", "parallel.pp=2", "running ahead"])
def test_batching_and_preemption_change_no_answer(shop, layout):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    tiny.save("llama", shop.folder / "model", rope_parameters=rope, max_position_embeddings=64)
    (common,) = prompts(70)
    sampled = {
        "top_p": 0.9,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.2,
        "ignore_eos": True,
    }
    requests = [
        Request(common[:size], max_tokens=130 + size % 3, seed=size, **sampled)
        for size in (70, 5, 66, 30, 69, 60)
    ]
    words = ["limits.max_seq_len=256", *[layout] * ("=" in layout)]
    with shop.engine(*words) as engine:
        alone = [engine.generate(request).token_ids for request in requests]
    with shop.engine(*words, cache_pages=9) as engine:
        engine._replicas._max_in_flight += layout == "running ahead"
        scheduler, preempted = engine._replicas._schedulers[0], False
        answers = [engine.submit(request) for request in requests]
        while len(scheduler):
            engine.step()
            preempted |= any(len(one.tokens) > one.prompt_length for one in scheduler.waiting)
        assert preempted
        assert [answer.completion.token_ids for answer in answers] == alone
        assert engine.free_pages == 8


def test_a_shared_prefix_is_not_computed_again(shop, llama, monkeypatch):
    (prompt,) = prompts(200)
    with shop.engine() as engine:
        first = engine.generate(Request(prompt, **GREEDY))
        steps, submit = [], engine._replicas._executor.submit
        monkeypatch.setattr(
            engine._replicas._executor,
            "submit",
            lambda replica, step: (steps.append(step), submit(replica, step)),
        )
        assert engine.generate(Request(prompt, **GREEDY)).token_ids == first.token_ids
    assert steps[0].lengths.tolist() == [200 - 192]


def test_pipeline_stages_get_separate_batches(shop, llama):
    with shop.engine("parallel.pp=2") as engine:
        for prompt in prompts(4, 4, 4, 4):
            engine.submit(Request(prompt, **GREEDY))
        for _ in range(5):
            assert len(engine.step()) == 2
            assert [len(step.sampled) for step in engine._replicas._in_flight[0]] == [2]


def test_repetition_penalty_is_transformers(shop, llama):
    (prompt,) = prompts(150)
    expected = llama.generate(
        torch.tensor([prompt]),
        max_new_tokens=30,
        do_sample=False,
        repetition_penalty=1.5,
        eos_token_id=None,
    )
    with shop.engine() as engine:
        answer = engine.generate(Request(prompt, 30, repetition_penalty=1.5, **GREEDY))
    assert answer.token_ids == expected[0, 150:].tolist()


def draw(logits, counts=None, position=0, **changes):
    values = dict(zip(sampling.SETTINGS, (1.0, 1, 0, 1, 0, 0, 0), strict=True)) | changes
    counts = torch.zeros(1, len(logits), dtype=torch.int32) if counts is None else counts
    state = sampling.SamplerState(
        torch.tensor([list(values.values())]).float(), torch.tensor([7]), counts, torch.zeros(1)
    )
    return int(
        sampling.sample(logits[None], torch.tensor([0]), torch.tensor([position]), state)[0, 0]
    )


def test_presence_and_frequency_cover_only_the_output():
    counts = torch.tensor([[1, 2 * 65536, 0]], dtype=torch.int32)
    assert (
        draw(torch.tensor([1.0, 1.2, 0.9]), counts.clone(), temperature=0, presence_penalty=0.5)
        == 0
    )
    assert (
        draw(torch.tensor([1.0, 60.0, 0.9]), counts.clone(), temperature=0, frequency_penalty=0.001)
        == 0
    )


def test_draws_follow_transformers_distribution():
    logits = torch.tensor([2.0, 0.5, 1.5, -1.0, 1.0, 0.0, 0.8, 1.9])
    warped = logits[None]
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(6),
        transformers.TopPLogitsWarper(0.85),
    ):
        warped = warper(None, warped)
    seen = Counter(
        draw(logits, position=n, temperature=0.8, top_k=6, top_p=0.85) for n in range(3000)
    )
    for token, chance in enumerate(warped.softmax(-1)[0].tolist()):
        assert abs(seen[token] - 3000 * chance) <= 4 * math.sqrt(3000 * chance)


def test_an_engine_moves_and_its_damage_is_named(shop, llama):
    shop.build().engine.rename("moved")
    assert shop.build("output=moved").stages["shard"].status == "cached"
    with Path("moved/rank-0/layer-001.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")
    with pytest.raises(ShardwrightError, match=r"layer-001\.safetensors is missing or damaged"):
        Engine.load("moved")
    shutil.rmtree("moved")
    assert shop.build("output=moved").stages["shard"].status == "ran"
    Engine.load("moved").close()
