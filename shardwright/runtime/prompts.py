"""From what a user asks to the tokens that an engine takes. It needs no rank, and no weight."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from shardwright.engines.folder import TOKENIZER
from shardwright.engines.manifest import Manifest
from shardwright.runtime.request import Request
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.chat import ChatTemplate
from shardwright.tokenization.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Prompts:
    folder: Path
    """Of the tokenizer's files."""
    tokenizer: Tokenizer | None
    vocab: int
    longest: int
    """Prompt plus answer."""

    @classmethod
    def of(cls, engine: Path, manifest: Manifest) -> Self:
        folder = engine / TOKENIZER
        tokenizer = load_tokenizer(folder, manifest.tokenizer)
        return cls(folder, tokenizer, manifest.spec.vocab, manifest.limits.max_seq_len)

    def within(self, tokens: int) -> Self:
        """The same for an engine whose cache holds only so many."""
        return replace(self, longest=min(self.longest, tokens))

    def admit(self, request: Request) -> list[int]:
        """The tokens of a request's prompt, if the engine can take the request."""
        request.check()
        if request.stops:
            self._require_tokenizer()
        return self.tokens(request.prompt, room=1)

    def tokens(self, prompt: str | list[int], room: int) -> list[int]:
        tokens = (
            self._require_tokenizer().encode(prompt) if isinstance(prompt, str) else list(prompt)
        )
        if not tokens:
            raise ShardwrightError("The prompt is empty.")
        if len(tokens) + room > self.longest:
            raise ShardwrightError(
                f"The prompt has {len(tokens)} tokens, and this engine holds {self.longest} with "
                "the answer. Shorten it, or build with a larger limits.max_seq_len."
            )
        if min(tokens) < 0 or max(tokens) >= self.vocab:
            raise ShardwrightError(
                f"The prompt has a token id outside the vocabulary of {self.vocab}."
            )
        return tokens

    def chat(self, messages: Iterable[Mapping[str, Any]]) -> list[int]:
        text = self._template.render(messages)
        return self._require_tokenizer().encode(text, bare=True)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.read(self.folder)

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ShardwrightError(
                "This engine has no tokenizer, so it takes only token ids and no stop strings. For "
                "text, put tokenizer.json or tokenizer.model beside the weights and build again."
            )
        return self.tokenizer
