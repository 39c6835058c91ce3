"""The token windows that an engine is checked on."""

from pathlib import Path

import numpy as np

from shardwright.formats.floats import Array
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.tokenizer import CHARACTERS_A_TOKEN, Tokenizer

DEFAULT_TEXT = Path(__file__).with_name("default.txt")

_MAX_TEXT_BYTES = 256 << 20
_SHORTEST = 2


def windows(
    tokenizer: Tokenizer | None, text: Path | None, vocab: int, length: int, count: int
) -> Array:
    """[windows, tokens]: the first whole windows of the text, or with no tokenizer seeded ids."""
    if tokenizer is None:
        if text:
            raise ShardwrightError("validate.text needs a tokenizer, and this checkpoint has none.")
        return np.random.default_rng(0).integers(vocab, size=(1, length))
    content = files.read_text(text or DEFAULT_TEXT, _MAX_TEXT_BYTES)
    tokens = tokenizer.encode(content[: length * count * CHARACTERS_A_TOKEN])
    if len(tokens) < _SHORTEST:
        raise ShardwrightError(f"validate.text={text} has no text to check the engine on.")
    length = min(length, len(tokens))
    count = min(count if text else 1, len(tokens) // length)
    return np.array(tokens[: count * length]).reshape(count, length)
