"""The token windows that an engine is checked on."""

from pathlib import Path

import numpy as np

from shardwright.formats.floats import Array
from shardwright.system.errors import ShardwrightError
from shardwright.system.seeds import SEEDS
from shardwright.tokenization.datasets import Dataset
from shardwright.tokenization.tokenizer import Tokenizer

DEFAULT_TEXT = Path(__file__).with_name("default.txt")

_FEWEST_TOKENS = 2


def windows(
    tokenizer: Tokenizer | None, data: Dataset | None, vocab: int, length: int, count: int
) -> Array:
    """[windows, tokens]: the first whole windows of the data.

    With no data there is one window: of the built-in text, or with no tokenizer of seeded ids.
    """
    if data is None:
        if tokenizer is None:
            return np.random.default_rng(SEEDS["validate"]).integers(vocab, size=(1, length))
        data = Dataset(DEFAULT_TEXT, "validate.text")
        count = 1
    tokens = data.first_tokens(tokenizer, vocab=vocab, count=count * length)
    if len(tokens) < _FEWEST_TOKENS:
        raise ShardwrightError(f"{data.setting}={data.path} has no text to check the engine on.")
    length = min(length, len(tokens))
    return np.array(tokens[: len(tokens) // length * length]).reshape(-1, length)
