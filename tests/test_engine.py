"""`Engine` as its users see it: text in, text out, and refusals."""

import math
from pathlib import Path

import numpy as np
import tiny

from shardwright import Request

GREEDY = {"temperature": 0, "ignore_eos": True}


def prompts(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(tiny.VOCAB, size=length).tolist() for length in lengths]


def test_stopping_and_streaming(shop, llama):
    with shop.engine() as engine:
        whole = engine.generate("The ferry", max_tokens=60, **GREEDY)
        assert whole.text == engine.tokenizer.decode(whole.token_ids)
        assert (
            "".join(piece.text for piece in engine.stream("The ferry", max_tokens=60, **GREEDY))
            == whole.text
        )
        stop = next(whole.text[n : n + 3] for n in range(10, 90) if whole.text[n : n + 3].isascii())
        pieces = list(engine.stream("The ferry", max_tokens=60, stop=[stop], **GREEDY))
        assert "".join(piece.text for piece in pieces) == whole.text[: whole.text.index(stop)]
        assert pieces[-1].finish_reason == "stop"
        idle = engine.free_pages
        for _ in engine.stream("The ferry", max_tokens=60, **GREEDY):
            break
        assert engine.free_pages == idle
    tiny.edit_json(Path("model/generation_config.json"), eos_token_id=[whole.token_ids[3]])
    with shop.engine() as engine:
        answer = engine.generate("The ferry", max_tokens=60, temperature=0)
    assert (answer.finish_reason, answer.token_ids[-1]) == ("stop", whole.token_ids[3])


def test_a_bad_request_is_refused_and_the_others_finish(shop, llama):
    asked = [
        Request([1] * 32),
        Request([1, tiny.VOCAB]),
        Request([]),
        Request([1], temperature=math.nan),
        Request([1] * 30, **GREEDY),
    ]
    with shop.engine("limits.max_seq_len=32") as engine:
        *refused, good = engine.generate(asked)
    for answer, cause in zip(
        refused, ["max_seq_len", "outside the vocabulary", "empty", "temperature"], strict=True
    ):
        assert cause in answer.error
    assert (len(good.token_ids), good.finish_reason) == (2, "length")


def test_chat_template(shop, llama):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}bot:"
    Path("model/chat_template.jinja").write_text(template)
    Path("model/tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    with shop.engine() as engine:
        assert engine.chat_prompt(
            [{"role": "user", "content": "{{ x }}"}]
        ) == engine.tokenizer.encode("user: {{ x }}<end>bot:")
