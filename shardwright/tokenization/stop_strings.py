"""Finding a request's stop strings in an answer's text."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardwright.tokenization.tokenizer import Tokenizer

Mark = tuple[int, str]
"""Where in a text a special token was left out, and its spelling."""


@dataclass(frozen=True)
class _Stop:
    text: str
    marks: tuple[Mark, ...] = ()


class StopStrings:
    """An answer's text has no special tokens, so a stop that holds one is matched by its marks."""

    def __init__(self, stops: Sequence[str], tokenizer: Tokenizer) -> None:
        self._special_tokens = tokenizer.special_tokens
        with_marks = (_without_special_tokens(stop, tokenizer) for stop in stops)
        self._stops = [*map(_Stop, stops), *(stop for stop in with_marks if stop.marks)]
        self._marks: deque[Mark] = deque(maxlen=max(map(len, stops), default=0))

    def find(self, text: str, searched: int, token: int) -> int | None:
        """Where the first stop begins. Call it after each token, with the text up to that token.

        The first `searched` characters are as an earlier call saw them.
        """
        if token in self._special_tokens:
            self._marks.append((len(text), self._special_tokens[token]))
        starts = (start for stop in self._stops for start in self._starts(stop, text, searched))
        return min(starts, default=None)

    def held(self, text: str) -> int:
        """How many of the text's last characters may yet turn out to begin a stop."""
        sizes = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop.text), len(text)) + 1)
            if text.endswith(stop.text[:size])
        )
        return max(sizes, default=0)

    def _starts(self, stop: _Stop, text: str, searched: int) -> Iterator[int]:
        if not stop.marks:
            if (start := text.find(stop.text, max(searched - len(stop.text) + 1, 0))) >= 0:
                yield start
            return
        marks = list(self._marks)
        for first, (offset, _) in enumerate(marks):
            start, last = offset - stop.marks[0][0], first + len(stop.marks)
            seen = tuple((at - start, token) for at, token in marks[first:last])
            if start >= 0 and seen == stop.marks and text.startswith(stop.text, start):
                before_it = all(at <= start for at, _ in marks[:first])
                after_it = all(at >= start + len(stop.text) for at, _ in marks[last:])
                if before_it and after_it:  # no other special token interrupts it
                    yield start


def _without_special_tokens(stop: str, tokenizer: Tokenizer) -> _Stop:
    inside = [token for token in tokenizer.special_tokens.values() if token in stop]
    if not inside:
        return _Stop(stop)
    pattern = "|".join(map(re.escape, sorted(inside, key=len, reverse=True)))
    text, *rest = re.split(f"({pattern})", stop)
    marks = []
    for token, following in zip(rest[::2], rest[1::2], strict=True):
        marks.append((len(text), token))
        text += following
    return _Stop(text, tuple(marks))
