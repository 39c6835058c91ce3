"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from shardwright.runtime.request import Completion
from shardwright.serving.protocol import Json
from shardwright.tokenization.tokenizer import Tokenizer


class Spelling(NamedTuple):
    text: str
    """As OpenAI shows a token. Part of a character reads like `bytes:\\xe2`."""
    data: list[int] | None
    characters: int
    """Those of an answer's text that begin in it."""


@cache  # at most an entry for each token of the server's one vocabulary
def spell(token: int, tokenizer: Tokenizer | None) -> Spelling:
    if tokenizer is None:
        return Spelling(f"token_id:{token}", None, 0)
    data = tokenizer.token_bytes(token)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
    begun = sum(byte & 0xC0 != 0x80 for byte in data)
    return Spelling(text, list(data), begun if tokenizer.has_text(token) else 0)


def for_chat(piece: Completion, tokenizer: Tokenizer | None) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelling = spell(token, tokenizer)
        return {"token": spelling.text, "logprob": logprob, "bytes": spelling.data}

    tops = piece.top_logprobs or [{}] * len(piece.token_ids)
    return [
        entry(token, logprob) | {"top_logprobs": [entry(*one) for one in top.items()]}
        for token, logprob, top in zip(piece.token_ids, piece.logprobs, tops, strict=True)
    ]


class CompletionLogprobs:
    """The columns of a choice's `logprobs`."""

    def __init__(self, tokenizer: Tokenizer | None, with_top: bool) -> None:
        self._tokenizer = tokenizer
        self.columns: Json = {"tokens": [], "token_logprobs": [], "text_offset": []}
        self.columns["top_logprobs"] = [] if with_top else None

    def add(
        self,
        tokens: Sequence[int],
        logprobs: Sequence[float | None],
        tops: Sequence[dict[int, float]] | None,
        offset: int,
    ) -> int:
        """Returns the offset in the text at which these tokens end."""
        for row, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            spelling = spell(token, self._tokenizer)
            self.columns["tokens"].append(spelling.text)
            self.columns["token_logprobs"].append(logprob)
            self.columns["text_offset"].append(offset)
            offset += spelling.characters
            if self.columns["top_logprobs"] is not None:
                top = self._top(tops[row], token, logprob) if tops and logprob is not None else None
                self.columns["top_logprobs"].append(top)
        return offset

    def _top(self, top: dict[int, float], token: int, logprob: float) -> dict[str, float]:
        """With the token that is there. Of two that are spelled alike, the likelier stays."""
        by_text: dict[str, float] = {}
        for one, value in (*top.items(), (token, logprob)):
            by_text.setdefault(spell(one, self._tokenizer).text, value)
        return by_text
