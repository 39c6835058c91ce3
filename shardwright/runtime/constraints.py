"""Token masks: which tokens a request's grammar and `min_tokens` allow next."""

import math
import threading
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from shardwright.formats.floats import Array
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import Request
from shardwright.system import resources
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import grammars

_GRAMMARS_KEPT = 32
_MOST_THREADS = 8


@dataclass
class Constraint:
    """One request's place in its grammar, and the tokens that it must still write."""

    matcher: LLMatcher | None
    tokens_owed: int
    end_ids: frozenset[int]
    first_mask: Array | None = None

    def accept(self, token: int) -> bool:
        """Returns whether the text is complete, so that nothing but an end token could follow."""
        self.tokens_owed -= 1
        matcher = self.matcher
        return matcher is not None and matcher.consume_token(token) and matcher.is_stopped()


class Constraints:
    """`start` may run on any thread. llguidance releases the GIL while it works."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._words = math.ceil(prompts.vocab / 32)
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)
        self._tokenizer: LLTokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        self._buffer = np.empty((0, self._words), np.int32)

    def start(self, request: Request) -> Constraint | None:
        """For an admitted request. A grammar that is new can take a second to compile."""
        if not (request.grammar or request.min_tokens):
            return None
        matcher, mask = None, np.empty(self._words, np.int32)
        if request.grammar:
            fresh, first_mask = self._compiled(request.grammar)
            with self._tokenizer_lock:  # a matcher is not for two threads at once
                matcher, mask = fresh.deep_copy(), first_mask.copy()
        constraint = Constraint(matcher, request.min_tokens, self._prompts.end_ids(request))
        first = self._finish_mask(constraint, mask)
        if isinstance(first, ShardwrightError):
            raise first
        constraint.first_mask = first
        return constraint

    def masks(self, constraints: list[Constraint]) -> list[Array | ShardwrightError | None]:
        """Each one's next mask, good until the next call. None if it constrains no more."""
        matchers = [(one.matcher, row) for row, one in enumerate(constraints) if one.matcher]
        words = self._grammar_words() if matchers else self._words
        if len(self._buffer) < len(constraints) or self._buffer.shape[1] < words:
            self._buffer = np.empty((len(constraints), words), np.int32)
        if matchers:
            fill_next_token_bitmask_par(self._executor, matchers, self._buffer)
        return list(map(self._finish_mask, constraints, self._buffer[:, : self._words]))

    def read_vocabulary(self) -> LLTokenizer:
        """It takes about a second for 100,000 tokens, so it waits for the first grammar."""
        with self._tokenizer_lock:
            if self._tokenizer is None:
                backend = self._prompts.require_tokenizer().backend
                # Either may be the larger: a model's is padded, and may lack an image's tokens.
                size = max(self._prompts.vocab, backend.get_vocab_size())
                end_ids = list(self._prompts.spec.end_ids) or None
                try:
                    self._tokenizer = LLTokenizer(backend.to_str(), size, end_ids)
                except ValueError as error:
                    raise ShardwrightError(
                        f"Structured output cannot work with this model's tokenizer: {error}"
                    ) from None
            return self._tokenizer

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(resources.cores(), _MOST_THREADS))

    def _grammar_words(self) -> int:
        assert self._tokenizer
        return math.ceil(self._tokenizer.vocab_size / 32)

    def _compile(self, grammar: str) -> tuple[LLMatcher, Array]:
        matcher = LLMatcher(self.read_vocabulary(), grammar, log_level=0, limits=grammars.LIMITS)
        mask = np.empty((1, self._grammar_words()), np.int32)
        fill_next_token_bitmask(matcher, mask)
        if matcher.is_error():
            raise grammars.refusal(matcher.get_error())
        return matcher, mask[0, : self._words]

    def _finish_mask(self, constraint: Constraint, mask: Array) -> Array | ShardwrightError | None:
        """`mask` has the grammar's tokens, if there is a grammar."""
        if constraint.matcher is None:
            if constraint.tokens_owed <= 0:
                return None
            mask.fill(-1)
        elif constraint.matcher.is_error():
            return grammars.refusal(constraint.matcher.get_error())
        if spare := -self._prompts.vocab % 32:
            mask[-1] &= (1 << (32 - spare)) - 1
        if constraint.tokens_owed > 0:
            without_ends = mask.view(np.uint32).copy()
            for token in constraint.end_ids:
                if token < self._prompts.vocab:
                    without_ends[token // 32] &= 0xFFFFFFFF ^ (1 << token % 32)
            if without_ends.any():  # else the grammar allows only an end
                return without_ends.view(np.int32)
        if not np.count_nonzero(mask):
            return grammars.refusal("no token of this model can continue the text")
        return mask
