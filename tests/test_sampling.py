"""Masks, min-p and the fields that end an answer or score it."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch
import transformers

from shardwright import Request, ShardwrightError
from shardwright.kernels import sampling
from shardwright.kernels.suite import triton_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new_state(settings, vocab, token_masks=None):
    rows = len(settings)
    return sampling.SamplerState(
        torch.tensor(settings, dtype=torch.float32, device=DEVICE),
        torch.arange(rows, device=DEVICE),
        torch.zeros(rows, vocab, dtype=torch.int32, device=DEVICE),
        torch.zeros(rows, dtype=torch.int32, device=DEVICE),
        token_masks,
    )


def test_the_kernel_obeys_masks_and_min_p():
    vocab = 5003
    settings = [
        [0, 1, 0, 1, 0, 0, 0],
        [1, 1, 0, 1.3, 0, 0, 0],
        [2, 0.9, 50, 1, 0, 0, 0],
        [1.5, 1, 0, 1, 0, 0, 0.2],
        [1, 1, 0, 1, 0, 0, 1],
        [3, 0.9, 0, 1, 0, 0, 0.5],
    ]
    allowed = [[31, 32, 5002], [4100], [0, 63, 4095, 4096], list(range(1, vocab, 3)), [], []]
    bits = torch.zeros(len(settings), 32 * (1 + math.ceil(vocab / 32)), dtype=torch.int64)
    for row, tokens in enumerate(allowed):
        bits[row, 0], bits[row, [32 + token for token in tokens]] = bool(tokens), 1
    masks = (bits.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int().to(DEVICE)
    state = new_state(settings, vocab, masks)
    twin = replace(state, counts=state.counts.clone())
    rows = torch.arange(len(settings), dtype=torch.int32, device=DEVICE)
    for position in range(3):
        logits = (torch.randn(len(settings), vocab) * 3).to(DEVICE)
        ours = triton_kernels().sample(logits, rows, rows * 0 + position, state).cpu()
        plain = sampling.sample(logits, rows, rows * 0 + position, twin)
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=0)
        tokens = ours[:, 0].long()
        assert all(token in own for token, own in zip(tokens.tolist(), allowed[:4], strict=False))
        assert tokens[4] == logits[4].argmax()
        torch.testing.assert_close(ours[:, 1], logits.cpu().log_softmax(-1)[rows.cpu(), tokens])


def test_min_p_follows_transformers():
    logits = torch.tensor([[2.0, 0.5, 1.5, -1.0, 1.0, 0.0, 0.8, 1.9]])
    warped = transformers.TopPLogitsWarper(0.9)(None, logits / 0.8)
    chances = transformers.MinPLogitsWarper(0.25)(None, warped).softmax(-1)[0]
    state, rows = new_state([[0.8, 0.9, 0, 1, 0, 0, 0.25]], 8), torch.zeros(2000, dtype=torch.int32)
    drawn = sampling.sample(logits.expand(2000, -1).to(DEVICE), rows, torch.arange(2000), state)
    seen = Counter(drawn[:, 0].tolist())
    assert len(seen) == 4
    for token, chance in enumerate(chances.tolist()):
        assert abs(seen[token] - 2000 * chance) <= 4 * math.sqrt(2000 * chance)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_ends_biases_and_scores_against_transformers(shop, in_flight):
    model = tiny.save("llama", shop.folder / "model", tokenizer=True)
    prompt, greedy = [5, 9, 77, 31], {"temperature": 0, "max_tokens": 12}

    def reference(**settings):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=12, **settings)
        return tokens[0, len(prompt) :].tolist()

    with shop.engine() as engine:
        engine._replicas._max_in_flight = in_flight
        end = (plain := reference(eos_token_id=None))[1]
        stopped, longer, biased, scored = engine.generate(
            [
                Request(prompt, stop_token_ids=[end]),
                Request(prompt, stop_token_ids=[end], min_tokens=6),
                Request(prompt, logit_bias={plain[0]: -100, 40: 1.5}),
                Request(prompt, prompt_logprobs=True, top_logprobs=3),
            ],
            ignore_eos=True,
            **greedy,
        )
        assert (stopped.token_ids, stopped.finish_reason) == (reference(eos_token_id=end), "stop")
        assert longer.token_ids == reference(eos_token_id=end, min_new_tokens=6)
        bias = [[[plain[0]], -100.0], [[40], 1.5]]
        assert biased.token_ids == reference(eos_token_id=None, sequence_bias=bias)
        wanted = model(torch.tensor([prompt + plain])).logits[0].detach().log_softmax(-1)
        expected = wanted[range(3), prompt[1:]].tolist()
        assert scored.prompt_logprobs == pytest.approx(expected, abs=1e-3)
        tops = scored.prompt_top_logprobs + scored.top_logprobs
        assert [list(top) for top in tops] == wanted[:-1].topk(3).indices.tolist()

        special = Request(prompt, 3, logit_bias={0: 100}, ignore_eos=True)
        assert engine.generate(special).text == ""
        assert engine.generate(special, skip_special_tokens=False).text == "<end>" * 3
        letter = {engine.tokenizer.encode("a")[0]: 100}
        assert engine.generate("The", logit_bias=letter, stop="a", min_tokens=3).text == "aaa"
        for message, settings in {
            "min_p must be": {"min_p": 2},
            "above max_tokens": {"min_tokens": 5, "max_tokens": 4},
            "stop_token_ids has an id": {"stop_token_ids": [tiny.VOCAB]},
            "logit_bias has the token id": {"logit_bias": {"x": 1}},
        }.items():
            with pytest.raises(ShardwrightError, match=message):
                engine.generate("The", **settings)
