"""`Engine` as its users see it: text in, text out, and refusals."""

import io
import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import tokenizers
import transformers
import vocabularies

from shardwright import Engine, Request, ShardwrightError
from shardwright.cli import generate
from shardwright.serving import protocol
from shardwright.tokenization.tokenizer import CHUNK_CHARACTERS, Tokenizer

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


def byte_ids(text):
    return [3 + byte for byte in text.encode()]


WORDS = {word: 260 + n for n, word in enumerate(["Q", "yes", "<|done|>", "more", "<|tool|>"])}


def save_scripted(chain, **names):
    """A model that follows each token of `chain` with the next. All but WORDS is spelt in bytes."""
    model = tiny.make("llama", num_hidden_layers=1, eos_token_id=2)
    for name, weight in model.named_parameters():
        weight.data.fill_(1.0 if "norm" in name else 0.0)
    ids = [WORDS.get(token, token) for token in chain]
    for place, (token, following) in enumerate(itertools.pairwise(ids)):
        model.model.embed_tokens.weight.data[token, place] = 1
        model.lm_head.weight.data[following, place] = 4
    model.save_pretrained("model")
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *WORDS]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.add_special_tokens(["</s>", "<|done|>", "<|tool|>"])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    fast.save_pretrained("model")


def whole_and_streamed(engine, prompt, **settings):
    whole = engine.generate(prompt, temperature=0, **settings)
    pieces = engine.stream(prompt, temperature=0, **settings)
    assert "".join(piece.text for piece in pieces) == whole.text
    return whole.text, whole.finish_reason, len(whole.token_ids)


def test_byte_tokens_after_a_prompt_that_ends_in_byte_tokens(shop):
    save_scripted([*byte_ids("\n猫\t"), "yes", 2])
    with shop.engine() as engine:
        assert whole_and_streamed(engine, "🙂🙂\n") == ("猫\tyes", "stop", 6)
        assert whole_and_streamed(engine, "🙂🙂\n", stop="\t") == ("猫", "stop", 4)
        assert whole_and_streamed(engine, "🙂🙂\n", max_tokens=3) == ("猫", "length", 3)


def test_stop_strings_that_hold_special_tokens(shop):
    save_scripted(["Q", "yes", "<|done|>", "<|tool|>", "more", "more"])
    endless = ("yesmoremore", "length", 5)
    with shop.engine() as engine:
        for stop, expected in [
            ("<|done|>", ("yes", "stop", 2)),
            ("s<|done|>", ("ye", "stop", 2)),
            ("<|done|><|tool|>mo", ("yes", "stop", 4)),
            (["<|tool|>", "more"], ("yes", "stop", 3)),
            ("<|done|>more", endless),
            ("e<|done|>", endless),
            ("done", endless),
        ]:
            assert whole_and_streamed(engine, "Q", stop=stop, max_tokens=5) == expected, stop


def test_an_end_token_that_only_the_tokenizer_names(shop):
    save_scripted(["Q", "yes", "<|done|>", "more", "more"], eos_token="<|done|>")
    with shop.engine() as engine:
        assert whole_and_streamed(engine, "Q") == ("yes", "stop", 2)
        assert engine.generate("Q", max_tokens=3, **GREEDY).text == "yesmore"


def run_generate(capsys, *words, lines=()):
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    capsys.readouterr()
    status = generate.main(["engine", *words, *(["--input", "in.jsonl"] if lines else [])])
    output = capsys.readouterr().out
    return status, list(map(json.loads, output.splitlines())) if lines else output


def test_the_generation_config_fills_what_a_request_leaves_out(shop, llama, capsys):
    model = {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "repetition_penalty": 1.5, "min_p": 0.9}
    usual = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "max_tokens": 16}
    usual["min_p"] = 0
    with shop.engine() as engine:
        by_model = engine.generate("The", seed=1, max_tokens=9, **model)
        by_openai = engine.generate("The", seed=1)
        greedy = engine.generate("The", max_tokens=64, **model | {"temperature": 0})
    assert by_model.token_ids != by_openai.token_ids[:9]
    path = Path("model/generation_config.json")
    tiny.edit_json(path, do_sample=True, max_new_tokens=9, typical_p=0.1, **model)
    assert "typical_p" in shop.build().stages["convert"].metrics["notes"][0]
    with Engine.load("engine") as engine:
        assert engine.generate("The", seed=1).token_ids == by_model.token_ids
        assert engine.generate("The", seed=1, **usual).token_ids == by_openai.token_ids
        (served,) = protocol.read_completion(
            b'{"prompt": "a", "top_k": 0}', engine.prompts
        ).requests
        assert (served.temperature, served.top_k, served.max_tokens) == (0.6, 0, 9)
    _, (line,) = run_generate(capsys, lines=[{"prompt": "The", "seed": 1}])
    assert line["token_ids"] == by_model.token_ids
    assert run_generate(capsys, "The") == (0, greedy.text + "\n")
    tiny.edit_json(path, do_sample=False)
    with shop.engine() as engine:
        assert engine.generate("The").token_ids == greedy.token_ids[:9]


def test_every_key_of_a_message_and_the_templates_variables_reach_the_template(shop, llama):
    Path("model/chat_template.jinja").write_text(vocabularies.TEMPLATE + "{{ messages[0].mood }}")
    call = {"id": "1", "type": "function", "function": {"name": "tides", "arguments": "{}"}}
    messages = [
        {"role": "user", "name": "pilot", "content": "Tide?", "mood": "calm"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Low."},
    ]
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    switch = {"enable_thinking": False}
    given = [message | {"content": message["content"] or ""} for message in messages]
    expected = theirs.apply_chat_template(given, add_generation_prompt=True, **switch)["input_ids"]

    def served(**body):
        return protocol.read_chat(json.dumps(body).encode(), engine.prompts).requests[0]

    with shop.engine() as engine:
        assert engine.chat_prompt(messages, chat_template_kwargs=switch) == expected
        request = served(messages=messages, chat_template_kwargs=switch)
        assert (request.prompt, request.max_tokens) == (expected, 512 - len(expected))
        with pytest.raises(ShardwrightError, match="Did you mean 'content'"):
            served(messages=[{"role": "user", "contents": "Tide?"}])
        with pytest.raises(ShardwrightError, match="cannot set chat_template"):
            served(messages=messages, chat_template_kwargs={"chat_template": "mine"})


def test_a_file_of_chats(shop, llama, capsys):
    Path("model/chat_template.jinja").write_text(vocabularies.TEMPLATE)
    messages, switch = [{"role": "user", "content": "Tide?"}], {"enable_thinking": False}
    with shop.engine() as engine:
        asked = [engine.chat_prompt(messages), engine.chat_prompt(messages, switch), "Tide?"]
        chat, switched, plain = (a.token_ids for a in engine.generate(asked, temperature=0))
    assert chat != switched != plain != chat
    lines = [
        {"prompt": "Tide?"},
        {"messages": messages},
        {"messages": messages, "chat_template_kwargs": switch},
        {"messages": messages, "prompt": "Tide?"},
        {"messages": "Tide?"},
    ]
    for flags, first in (["--chat"], chat), ([], plain):
        status, answers = run_generate(capsys, "--temperature", "0", *flags, lines=lines)
        assert [answer["token_ids"] for answer in answers] == [first, chat, switched, [], []]
        assert (status, "not both" in answers[3]["error"]) == (1, True)


def test_whole_numbers_may_be_written_as_floats(shop, llama, capsys):
    with shop.engine() as engine:
        assert len(engine.generate("The", max_tokens=4.0, top_k=2.0, **GREEDY).token_ids) == 4
        with pytest.raises(ShardwrightError, match="whole number"):
            engine.generate("The", max_tokens=4.5)
        body = b'{"prompt": "a", "max_tokens": 4.0, "n": 2.0, "seed": 1e30}'
        served = protocol.read_completion(body, engine.prompts).requests
        assert [(request.max_tokens, request.seed < 2**64) for request in served] == [(4, True)] * 2
    lines = [{"prompt": "The", "max_tokens": count, **GREEDY} for count in (4.0, 4.5)]
    _, (whole, fraction) = run_generate(capsys, lines=lines)
    assert (len(whole["token_ids"]), fraction["finish_reason"]) == (4, "error")


def test_generate_takes_the_load_flags(shop, llama, capsys):
    shop.build("limits.max_seq_len=32")
    lines = [{"prompt": [1] * 40, "max_tokens": 99, **GREEDY}]
    assert "--max-seq-len" in run_generate(capsys, lines=lines)[1][0]["error"]
    assert len(run_generate(capsys, "--max-seq-len", "48", lines=lines)[1][0]["token_ids"]) == 8


def test_requests_are_taken_only_as_room_opens(shop, llama):
    """Even behind a first answer that takes long, and from a source that never ends."""
    taken = itertools.count()
    short = (Request([1 + next(taken) % 9], max_tokens=1) for _ in itertools.repeat(None))
    with shop.engine("limits.max_batch_size=2") as engine:
        idle = engine.free_pages
        answers = engine.completions(itertools.chain([Request([1], 100, **GREEDY)], short))
        assert len(next(answers).token_ids) == 100
        assert 8 < next(taken) <= 64
        assert [len(one.token_ids) for one in itertools.islice(answers, 70)] == [1] * 70
        answers.close()
        assert engine.free_pages == idle


@pytest.mark.parametrize("line", [b'{"prompt": [1], "max_tokens": 1}\n', b"not a request\n"])
def test_the_first_answer_comes_before_the_input_is_read(shop, llama, monkeypatch, line):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError(requests.tell())

    shop.build()
    requests = io.BytesIO(line * 100_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(requests))
    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    with pytest.raises(BrokenPipeError) as first_answer:
        generate.main(["engine", "--input", "-"])
    assert first_answer.value.args[0] <= 1 << 16


def test_a_bad_line_costs_only_its_own_answer(shop, llama, capsys, monkeypatch):
    monkeypatch.setattr(generate.json_lines, "MAX_LINE_CHARACTERS", 100)
    good = '{"prompt": "é", "max_tokens": 1}'
    lines = [good.encode("utf-8-sig"), b"", good.encode("latin-1"), b"x" * 999, good.encode()]
    Path("requests.jsonl").write_bytes(b"\r\n".join(lines))
    shop.build()
    status, output = run_generate(capsys, "--input", "requests.jsonl")
    errors = [json.loads(line).get("error") for line in output.splitlines()]
    assert (status, len(errors), errors[0], errors[3]) == (1, 4, None, None)
    assert "not UTF-8" in errors[1]
    assert "past the limit" in errors[2]


@pytest.mark.parametrize("word", ["long ", "猫"])
def test_a_prompt_far_past_the_limit_is_refused_after_one_chunk(shop, llama, monkeypatch, word):
    Path("model/chat_template.jinja").write_text(vocabularies.TEMPLATE)
    sizes, encode = [], Tokenizer.encode

    def counting(self, text, *args, **kwargs):
        sizes.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    with shop.engine() as engine:
        with pytest.raises(ShardwrightError, match="more than 512 tokens"):
            engine.generate(word * 1_200_000)
        with pytest.raises(ShardwrightError, match="more than 512 tokens"):
            engine.chat_prompt([{"role": "user", "content": word * 1_200_000}])
    assert sum(sizes) < 3 * CHUNK_CHARACTERS
