"""From what a user asks to the tokens that an engine takes. It needs no rank, and no weight."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from shardwright.engines.folder import TOKENIZER
from shardwright.engines.manifest import Manifest
from shardwright.runtime.request import Request
from shardwright.runtime.sequence import TokenOptions
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import chat, grammars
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

        It has token ids for a prompt, the model's defaults, a `max_tokens` that fits, and its
        `response_format` as a grammar.
        """
        request = request.with_defaults(**vars(self.spec.sampling)).checked()
        if request.stops:
            self.require_tokenizer()
        if options := TokenOptions.of(request):
            options.check(self.vocab)
        if not all(0 <= token < self.vocab for token in request.stop_token_ids or ()):
            raise ShardwrightError(
                f"stop_token_ids has an id outside the vocabulary of {self.vocab}."
            )
        grammar = request.grammar or grammars.of_response_format(request.response_format)
        if grammar and not (self.tokenizer and self.spec.end_ids):
            raise ShardwrightError(
                "Structured output needs an engine with a tokenizer and an end token. Put "
                "tokenizer.json and eos_token_id in the checkpoint, and build again."
            )
        tokens = self.tokens(request.prompt, room=1)
        wanted = max(request.resolve().max_tokens, request.min_tokens)
        max_tokens = min(wanted, self.longest - len(tokens))
        return replace(
            request,
            prompt=tokens,
            max_tokens=max_tokens,
            min_tokens=min(request.min_tokens, max_tokens),
            response_format=None,
            grammar=grammar,
            seed=None if request.seed is None else request.seed % 2**63,
        )

    def end_ids(self, request: Request) -> frozenset[int]:
        """The tokens that end its answer. A grammar has no other way to end an open text."""
        own = () if request.ignore_eos and not request.grammar else self.spec.end_ids
        return frozenset((*own, *(request.stop_token_ids or ())))

    def tokens(self, prompt: str | list[int], room: int) -> list[int]:
        """`room` is how many tokens must fit after the prompt."""
        tokens = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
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
        return self.encode(text, add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text that is far too long is refused before all of it is encoded."""
        tokenizer = self.require_tokenizer()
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

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ShardwrightError(
                "This engine has no tokenizer, so it takes only token ids and no stop strings. For "
                "text, put tokenizer.json or tokenizer.model beside the weights and build again."
            )
        return self.tokenizer
