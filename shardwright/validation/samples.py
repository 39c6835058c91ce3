"""The token windows that an engine is checked on."""

from pathlib import Path

import numpy as np

from shardwright.formats.floats import Array
from shardwright.runtime.prompts import Prompts
from shardwright.system.errors import ShardwrightError
from shardwright.system.seeds import SEEDS
from shardwright.tokenization import chat, records
from shardwright.tokenization.datasets import Dataset

DEFAULT_TEXT = Path(__file__).with_name("default.txt")

_FEWEST_TOKENS = 2
_PROBE_TOKENS = 1009  # a prime, so that a prompt which repeats them has no two pages alike
_CHARACTERS_A_TOKEN = 32  # far above any tokenizer's average


def windows(prompts: Prompts, data: Dataset | None, length: int, count: int) -> tuple[Array, bool]:
    """[windows, tokens]: the first whole windows of the data, and whether they are of chats.

    With no data there is one window: of the built-in text, or with no tokenizer of seeded ids.
    """
    if data is None:
        if prompts.tokenizer is None:
            return _seeded_ids(prompts, length)[None], False
        data = Dataset(DEFAULT_TEXT, "validate.text")
        count = 1
    tokens = _chat_tokens(prompts, data, count * length)
    is_chat = bool(tokens)
    if not is_chat:
        tokens = data.first_tokens(prompts.tokenizer, vocab=prompts.vocab, count=count * length)
    if len(tokens) < _FEWEST_TOKENS:
        raise ShardwrightError(f"{data.setting}={data.path} has no text to check the engine on.")
    length = min(length, len(tokens))
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length), is_chat


def probe_tokens(prompts: Prompts) -> list[int]:
    """What the probes' prompts are cut from, whatever the user's text is."""
    tokens: list[int] = windows(prompts, None, _PROBE_TOKENS, 1)[0][0].tolist()
    return tokens


def _seeded_ids(prompts: Prompts, length: int) -> Array:
    return np.random.default_rng(SEEDS["validate"]).integers(prompts.vocab, size=length)


def _chat_tokens(prompts: Prompts, data: Dataset, count: int) -> list[int]:
    """One chat after another, as the model's template writes them. Empty for other data."""
    tokenizer, tokens = prompts.tokenizer, list[int]()
    if tokenizer is None or "default" not in prompts.spec.chat_templates:
        return tokens
    for where, messages in records.chats(data.path, data.column, "validate.column"):
        try:
            text = chat.render(prompts.spec, messages, {"add_generation_prompt": False})
        except ShardwrightError as error:
            raise ShardwrightError(f"{where}: {error}") from None
        needed = text[: (count - len(tokens)) * _CHARACTERS_A_TOKEN]
        tokens += tokenizer.encode(needed, add_special_tokens=False)
        if len(tokens) >= count:
            break
    if max(tokens, default=0) >= prompts.vocab:
        raise ShardwrightError(
            f"{data.path} has a token outside the vocabulary of {prompts.vocab}."
        )
    return tokens[:count]
