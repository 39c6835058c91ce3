"""Published weights, from the Hugging Face Hub. Deselect with `-m "not hub"`."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from harness import assert_matches

from shardwright import Request
from shardwright.validation.samples import DEFAULT_TEXT

pytestmark = pytest.mark.hub

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The capital of France is"


@pytest.fixture(autouse=True)
def tidy(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def test_smollm2_in_float32(shop):
    model, tokenizer = tiny.load(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    text, chat = DEFAULT_TEXT.read_text()[:400], [{"role": "user", "content": "Hello"}]
    for tp in (1, 2, 3):
        with shop.engine(
            f"model.source={SMOL}", "model.dtype=float32", f"parallel.tp={tp}"
        ) as engine:
            assert engine.tokenizer.encode(text) == tokenizer.encode(text)
            assert_matches(engine, model, tokenizer.encode(text))
    assert (
        engine.chat_prompt(chat)
        == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    )


def test_smollm2_from_each_format(shop):
    model = tiny.load(SMOL).bfloat16()
    with shop.engine(f"model.source={SMOL}", "parallel.tp=2") as engine:
        request = Request(
            engine.tokenizer.encode(PROMPT), max_tokens=16, temperature=0, ignore_eos=True
        )
        expected = engine.generate(request)
    assert expected.text.startswith(" Paris")
    model.config.save_pretrained("bin")
    torch.save(model.state_dict(), "bin/pytorch_model.bin")
    tiny.save_as_meta(model, Path("meta"), files=3)
    for source in ("bin", "meta"):
        with shop.engine(f"model.source={source}", "parallel.tp=2") as engine:
            assert engine.generate(request).token_ids == expected.token_ids


def test_gpt2_gives_transformers_greedy_text(real):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokens = tiny.load(GPT2).generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=24, do_sample=False
    )
    with real.engine(f"model.source={GPT2}", "parallel.tp=2", "parallel.pp=2") as engine:
        assert PROMPT + engine.generate(
            PROMPT, max_tokens=24, temperature=0
        ).text == tokenizer.decode(tokens[0])
