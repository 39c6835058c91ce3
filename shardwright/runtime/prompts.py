"""From what a user asks to the tokens that an engine takes. It needs no rank, and no weight."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from shardwright.engines.folder import TOKENIZER
from shardwright.engines.manifest import Manifest
from shardwright.runtime.request import Request
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import chat
from shardwright.tokenization.conversion import convert_at_load
from shardwright.tokenization.spec import TokenizerSpec
from shardwright.tokenization.tokenizer import CHUNK_CHARACTERS, Tokenizer, load_tokenizer

_MISCOUNT = 1.01  # counting by chunks can be a few tokens off at each cut


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer | None
    spec: TokenizerSpec
    vocab: int
    longest: int
    """Prompt plus answer."""

    @classmethod
    def of(cls, engine: Path, manifest: Manifest) -> Self:
        folder, spec = engine / TOKENIZER, manifest.tokenizer
        if spec.unconverted:
            converted = convert_at_load(folder, spec)
            tokenizer, spec = converted.tokenizer, converted.spec
        else:
            tokenizer = load_tokenizer(folder, spec)
        return cls(tokenizer, spec, manifest.spec.vocab, manifest.limits.max_seq_len)

    def within(self, tokens: int) -> Self:
        """The same for an engine that was loaded to hold this many."""
        return replace(self, longest=tokens)

    def admit(self, request: Request) -> Request:
        """The request as the engine runs it, or an error.

        It has token ids for a prompt, the model's defaults, and a `max_tokens` that fits.
        """
        request = request.with_defaults(**vars(self.spec.sampling)).checked()
        if request.stops:
            self._require_tokenizer()
        tokens = self.tokens(request.prompt, room=1)
        return replace(
            request,
            prompt=tokens,
            max_tokens=min(request.resolve().max_tokens, self.longest - len(tokens)),
            seed=None if request.seed is None else request.seed % 2**63,
        )

    def tokens(self, prompt: str | list[int], room: int) -> list[int]:
        """`room` is how many tokens must fit after the prompt."""
        tokens = self._encode(prompt) if isinstance(prompt, str) else list(prompt)
        if not tokens:
            raise ShardwrightError("The prompt is empty.")
        if len(tokens) + room > self.longest:
            raise self._too_long(str(len(tokens)))
        if min(tokens) < 0 or max(tokens) >= self.vocab:
            raise ShardwrightError(
                f"The prompt has a token id outside the vocabulary of {self.vocab}."
            )
        return tokens

    def chat(
        self, messages: Iterable[chat.Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        text = chat.render(self.spec, messages, variables or {})
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that is far too long is refused before all of it is encoded."""
        tokenizer = self._require_tokenizer()
        if len(text) > max(CHUNK_CHARACTERS, self.longest):
            count = 0
            for chunk in tokenizer.encode_chunks([text]):
                count += len(chunk)
                if count > _MISCOUNT * self.longest:
                    raise self._too_long(f"more than {self.longest}")
        return tokenizer.encode(text, add_special_tokens)

    def _too_long(self, count: str) -> ShardwrightError:
        return ShardwrightError(
            f"The prompt has {count} tokens, and this engine holds {self.longest} with the answer. "
            "Shorten it, or load the engine with a larger --max-seq-len (max_seq_len)."
        )

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ShardwrightError(
                "This engine has no tokenizer, so it takes only token ids and no stop strings. For "
                "text, put tokenizer.json or tokenizer.model beside the weights and build again."
            )
        return self.tokenizer
