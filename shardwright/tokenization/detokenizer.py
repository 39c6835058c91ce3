"""Incremental decoding: an answer's text, as decoding it together with its prompt would give it."""

from collections.abc import Container, Iterable, Sequence

from tokenizers.decoders import DecodeStream

from shardwright.tokenization.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CHARACTER_BYTES = 4  # at most, in UTF-8; so also the most tokens that one character takes


class Detokenizer:
    """`DecodeStream` holds back half a character. This also holds back a run of byte tokens.

    Byte fallback decodes a run as a whole, and one stray byte turns all of it into U+FFFD. So its
    text is not known before the run ends.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], kept: Container[int] = ()
    ) -> None:
        """Of the special tokens, only those in `kept` become text."""
        self._tokenizer, self._kept = tokenizer, kept
        self._stream = DecodeStream(skip_special_tokens=False)
        self._context = _tail(tokenizer, prompt)
        """The tokens before those that are held. They decide such things as a leading space."""
        self._held: list[int] = []
        self._unstreamed = list(self._context)
        self._past_prompt = False

    def add(self, tokens: Iterable[int]) -> str:
        """The text that these tokens settle: no later token can change it."""
        tokens = [one for one in tokens if self._tokenizer.has_text(one) or one in self._kept]
        self._held += tokens
        self._unstreamed += tokens
        if not tokens or tokens[-1] in self._tokenizer.byte_ids:
            return ""
        text: str | None = self._stream.step(self._tokenizer.backend, self._unstreamed)
        self._unstreamed = []
        if text is None:
            return ""
        if not self._past_prompt:
            text = self._after_context(text)
            self._past_prompt = True
        self._context = self._held
        self._held = []
        return text

    def pending(self) -> str:
        """The rest of the text, if no token were to follow."""
        if not self._held:
            return ""
        return self._after_context(self._decode(self._context + self._held))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _after_context(self, text: str) -> str:
        before = self._decode(self._context)
        if text.startswith(before) or not before.endswith(_REPLACEMENT):
            return text[len(before) :]
        # A prompt of token ids ended inside a character. The answer completes it, and gets it.
        shortened = (self._context[:-count] for count in range(1, _CHARACTER_BYTES))
        starts = ["", before[:-1], *map(self._decode, shortened)]
        return text[max(len(start) for start in starts if text.startswith(start)) :]


def _tail(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[int]:
    """The prompt's last tokens, from before its last character and before any run of bytes."""
    tail: list[int] = []
    for token in filter(tokenizer.has_text, reversed(prompt)):
        tail.append(token)
        if len(tail) >= _CHARACTER_BYTES and token not in tokenizer.byte_ids:
            break
    return tail[::-1]
