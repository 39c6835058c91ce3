"""What a step can do besides sampling, and the limits that a load can change."""

from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
from harness import assert_matches

from shardwright import Engine, ShardwrightError
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.sequence import TokenOptions
from shardwright.runtime.step import ModelOutput, SchedulerOutput
from shardwright.system import framing

PROMPT = np.random.default_rng(0).integers(tiny.VOCAB, size=150).tolist()


def bitmask(tokens):
    allowed = np.zeros(320, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def allowed_after(token):
    return range(token % 5, tiny.VOCAB, 37)


def run(replicas, sequences):
    """Each sequence's log-probabilities. A mask depends on the last token, as a grammar's does."""
    logprobs = {sequence: [] for sequence in sequences}
    while any(len(one.tokens) < one.final_length for one in sequences):
        for sequence, token, logprob in replicas.step():
            logprobs[sequence].append(logprob)
            if sequence.token_mask is not None:
                replicas.set_token_mask(sequence, bitmask(allowed_after(token)))
            if len(sequence.tokens) == sequence.final_length:
                replicas.abort(sequence)
    return logprobs


def assert_top(ours, logprobs, count):
    assert list(ours) == logprobs.topk(count).indices.tolist()
    assert list(ours.values()) == pytest.approx(logprobs.topk(count).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", [[], ["parallel.tp=2", "parallel.pp=2"]], ids=["one", "four"])
def test_logprobs_masks_and_biases_against_transformers(shop, llama, layout):
    """In one batch, chunked, and with a prefix in common."""
    bias = {5: 4.0, 17: 3.5, 200: -100.0}
    asked = [
        (PROMPT[:125], None),
        (PROMPT[:62], TokenOptions(token_mask=bitmask(allowed_after(PROMPT[61])), top_logprobs=2)),
        (PROMPT, TokenOptions(prompt_logprobs=True, top_logprobs=3)),
        (PROMPT[:60], TokenOptions(logit_bias=bias)),
        (PROMPT[:1], TokenOptions(prompt_logprobs=True)),
    ]
    params = SamplingParams(max_tokens=10, temperature=0, frequency_penalty=0.5)
    with shop.engine(*layout, "limits.max_batch_tokens=80", cache_pages=9) as engine:
        replicas = engine._replicas
        replicas._max_in_flight = 2
        sequences = [replicas.add(params, list(prompt), options) for prompt, options in asked]
        reported = run(replicas, sequences)
    for sequence in sequences:
        tokens, start, options = sequence.tokens, sequence.prompt_length, sequence.options
        options = options or TokenOptions()
        wanted = llama(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)
        for n in range(start, len(tokens)):
            scores = wanted[n - 1] - 0.5 * torch.bincount(
                torch.tensor(tokens[start:n], dtype=torch.int64), minlength=tiny.VOCAB
            )
            for token, value in options.logit_bias.items():
                scores[token] += value
            if options.token_mask is not None:
                scores[list(allowed_after(tokens[n - 1]))] += 1000
            assert tokens[n] == scores.argmax()
            assert reported[sequence][n - start] == pytest.approx(
                float(wanted[n - 1, tokens[n]]), abs=1e-3
            )
        assert len(sequence.top_logprobs) == (10 if options.top_logprobs else 0)
        for n, top in enumerate(sequence.top_logprobs):
            assert_top(top, wanted[start - 1 + n], options.top_logprobs)
        assert len(sequence.prompt_logprobs) == (start - 1 if options.prompt_logprobs else 0)
        for n, (logprob, top) in enumerate(sequence.prompt_logprobs):
            assert logprob == pytest.approx(float(wanted[n, tokens[n + 1]]), abs=1e-3)
            assert_top(top, wanted[n], options.top_logprobs)


def test_steps_survive_the_wire_and_random_draws_obey_a_mask(shop, llama, monkeypatch):
    with shop.engine() as engine:
        replicas, executor = engine._replicas, engine._replicas._executor
        submit, collect = executor.submit, executor.collect
        monkeypatch.setattr(
            executor, "submit", lambda replica, step: submit(replica, wired(step, SchedulerOutput))
        )
        monkeypatch.setattr(executor, "collect", lambda: (0, wired(collect()[1], ModelOutput)))
        options = TokenOptions(
            token_mask=bitmask(allowed_after(0)),
            logit_bias={0: 1.0},
            prompt_logprobs=True,
            top_logprobs=1,
        )
        params = SamplingParams(temperature=3, top_k=50, top_p=0.95, seed=1)
        run(replicas, [sequence := replicas.add(params, [1, 0], options)])
    assert all(new in allowed_after(last) for last, new in pairwise(sequence.tokens[1:]))
    assert len(sequence.prompt_logprobs) == 1


def wired(message, kind):
    return framing.Decoder(kind).decode(framing.encode(message)[4:])


def test_bad_options_are_refused(shop, llama):
    refusals = {
        "top_logprobs must be from 0": TokenOptions(top_logprobs=-1),
        "outside the vocabulary": TokenOptions(logit_bias={tiny.VOCAB: 1.0}),
        "from -100 to 100, not nan": TokenOptions(logit_bias={0: float("nan")}),
        "allows no token": TokenOptions(token_mask=bitmask([tiny.VOCAB + 1])),
        "10 int32 words": TokenOptions(token_mask=np.ones(tiny.VOCAB, bool)),
    }
    with shop.engine() as engine:
        for message, options in refusals.items():
            with pytest.raises(ShardwrightError, match=message):
                engine._replicas.add(SamplingParams(), [1], options)
        assert not engine._replicas.step()


def test_limits_are_defaults(shop, llama):
    words = ("limits.max_seq_len=16", "limits.max_batch_size=1", "limits.max_batch_tokens=2")
    folder = shop.build(*words).engine
    with Engine.load(folder, max_seq_len=100, max_batch_size=3, dp=2) as engine:
        assert_matches(engine, llama)
        for token in range(7):
            engine._replicas.add(SamplingParams(), [token])
        assert [len(engine._replicas.step()) for _ in range(2)] == [3, 3]
    with Engine.load(folder, kv_dtype="int8") as engine:
        assert_matches(engine, llama, PROMPT[:16], tolerance=0.2)
        with pytest.raises(AssertionError):
            assert_matches(engine, llama, PROMPT[:16])
    for name, value in [
        ("max_seq_len", 0),
        ("max_seq_len", "8k"),
        ("max_batch_size", -1),
        ("dp", 0),
        ("dp", 1.5),
        ("kv_dtype", "fp16"),
        ("cache_pages", 1),
    ]:
        with pytest.raises(ShardwrightError, match=f"{name} (must|cannot) be.*{value}"):
            Engine.load(folder, **{name: value})


def test_logits_come_in_bounded_blocks(shop, llama):
    with shop.engine("limits.max_batch_tokens=2048", max_seq_len=600) as engine:
        sizes = [len(block) for block in engine.logits(PROMPT * 4, decoded=2)]
    assert sizes == [MAX_LOGITS_TOKENS, 598 - MAX_LOGITS_TOKENS, 1, 1]
