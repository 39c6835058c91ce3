"""Tokenizers that come as a bare data file."""

import base64
import io
from pathlib import Path

import pytest
import sentencepiece
import tiny

from shardwright import ShardwrightError
from shardwright.validation.samples import DEFAULT_TEXT

TEXT = "The ferry left at 1234, é"


def write_ranks(path):
    pieces = [*(bytes([n]) for n in range(256)), b"Th", b"The", b"12", b"123", b"1234"]
    path.write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    )


def test_sentencepiece(shop):
    tiny.save_as_meta(tiny.make("llama"), shop.folder / "model", files=1)
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=str(DEFAULT_TEXT), model_writer=data, vocab_size=200, minloglevel=2
    )
    Path("model/tokenizer.model").write_bytes(data.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())
    with shop.engine() as engine:
        prompt = engine.tokenizer.encode(TEXT)
        assert prompt == theirs.encode(TEXT, add_bos=True)
        answer = engine.generate(TEXT, seed=1, max_tokens=40)
        assert theirs.decode(prompt) + answer.text == theirs.decode(
            [t for t in prompt + answer.token_ids if t < 200]
        )


def test_llama3s_tiktoken_file(shop):
    tiny.save_as_meta(tiny.make("llama"), shop.folder / "model", files=1)
    write_ranks(Path("model/tokenizer.model"))
    with shop.engine() as engine:
        assert engine.tokenizer.encode("The1234<|eot_id|>") == [261, 257, 259, ord("4"), 270]
        assert engine.tokenizer.decode(engine.tokenizer.encode(TEXT)) == TEXT


def test_qwens_tiktoken_file(shop):
    tiny.save_as_qwen1(tiny.make("qwen2", num_key_value_heads=6), shop.folder / "model")
    write_ranks(Path("model/qwen.tiktoken"))
    with shop.engine() as engine:
        assert engine.tokenizer.encode("The12<|im_end|>") == [257, ord("1"), ord("2"), 263]


def test_no_tokenizer_says_what_to_supply(shop):
    tiny.save("llama", shop.folder / "model")
    with (
        shop.engine() as engine,
        pytest.raises(ShardwrightError, match=r"put tokenizer\.json or tokenizer\.model"),
    ):
        engine.generate("text")
