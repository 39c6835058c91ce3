"""A request at the level of tokens, as the scheduler tracks it."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import xxhash

from shardwright.formats.floats import Array
from shardwright.kernels.operands import PAGE
from shardwright.runtime.request import Request, SamplingParams
from shardwright.runtime.step import Frequencies
from shardwright.system.errors import ShardwrightError

_MAX_TOP_LOGPROBS = 256
_MAX_BIAS = 100  # OpenAI's
_MAX_BIASED_TOKENS = 1024  # they go to the device at each step, which other requests wait for


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """What a request may ask beyond sampling. A step with none of these pays nothing for them."""

    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    prompt_logprobs: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to these tokens' logits before sampling."""
    token_mask: Array | None = None
    """The tokens that may come first. `Replicas.set_token_mask` changes it for later ones.

    An int32 bitmask, as grammar libraries write it: token t is bit t % 32 of word t // 32."""

    @classmethod
    def of(cls, request: Request, token_mask: Array | None = None) -> Self | None:
        """None for a request that asks for none of them."""
        scored = request.top_logprobs or request.prompt_logprobs
        if not (scored or request.logit_bias) and token_mask is None:
            return None
        return cls(
            top_logprobs=request.top_logprobs,
            prompt_logprobs=request.prompt_logprobs,
            logit_bias=request.logit_bias or {},
            token_mask=token_mask,
        )

    def check(self, vocab: int) -> None:
        most = min(vocab, _MAX_TOP_LOGPROBS)
        if not 0 <= self.top_logprobs <= most:
            raise ShardwrightError(
                f"top_logprobs must be from 0 to {most}, not {self.top_logprobs}."
            )
        if len(self.logit_bias) > _MAX_BIASED_TOKENS:
            raise ShardwrightError(f"logit_bias takes up to {_MAX_BIASED_TOKENS} tokens.")
        for token, bias in self.logit_bias.items():
            if not (isinstance(token, int | np.integer) and 0 <= token < vocab):
                raise ShardwrightError(
                    f"logit_bias has the token id {token!r}, outside the vocabulary of {vocab}."
                )
            if not -_MAX_BIAS <= bias <= _MAX_BIAS:
                raise ShardwrightError(
                    f"A logit_bias must be from {-_MAX_BIAS} to {_MAX_BIAS}, not {bias}."
                )


def checked_mask(token_mask: Array, vocab: int) -> Array:
    """A copy, since a grammar library reuses its buffer."""
    words = math.ceil(vocab / 32)
    if token_mask.dtype != np.int32 or token_mask.shape != (words,):
        raise ShardwrightError(f"A token mask must be {words} int32 words, a bit for each token.")
    last_word = int(token_mask[-1]) & ((1 << (vocab % 32 or 32)) - 1)
    if not (last_word or np.count_nonzero(token_mask[:-1])):
        raise ShardwrightError("The token mask allows no token.")
    return token_mask.copy()


class TokenLogprobs(NamedTuple):
    """At one position, under the model's own distribution."""

    logprob: float
    """Of the token that is there."""
    top: dict[int, float]
    """The likeliest tokens, best first."""


@dataclass(eq=False, slots=True)
class Sequence:
    params: SamplingParams
    tokens: list[int]
    """The prompt, then the output as it comes back."""
    prompt_length: int
    final_length: int
    options: TokenOptions | None = None
    logits_decodes: int | None = None
    """Set to get the prompt's logits in place of an output. So many last tokens are decodes."""

    token_mask: Array | None = None
    """For the next token."""
    group: int | None = None
    """Whose it is, such as an HTTP request's. Groups share the batch and the token budget."""
    admitted_at: float | None = None
    """When it first ran, by `time.monotonic`."""
    num_cached_tokens: int = 0
    """Of its prompt, those that came from the prefix cache then."""
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """If asked for: of each prompt token but the first. Complete once there is an output."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If asked for: the likeliest tokens at each position of the output."""

    num_computed_tokens: int = 0
    """Those whose KV is in the cache, or will be once the steps in flight have run."""
    num_in_flight: int = 0
    """Tokens that are being sampled."""
    num_scored_tokens: int = 0
    """Prompt positions whose log-probabilities have been scheduled."""
    frequencies: Frequencies = ()
    rope_limit: int = 0
    """The longest that it may grow with these frequencies."""

    req_index: int = -1
    blocks: list[list[int]] = field(default_factory=list)
    """For each cache group."""
    num_allocated_tokens: int = 0
    """Every group has blocks up to this position."""
    num_cached_blocks: int = 0
    """The leading blocks that are in the prefix cache, or were offered to it."""
    block_hashes: list[bytes] = field(default_factory=list)
    state_slot: int = 0
    """Of its recurrent state, if the model has one."""
    snapshot_positions: list[int] = field(default_factory=list)
    """Where steps must end, so that its state there can be kept for later sequences."""

    @property
    def reusable_tokens(self) -> int:
        """The most that may come from the prefix cache, which holds no logits."""
        if self.logits_decodes is not None:
            return 0
        if self.unscored:
            return self.num_scored_tokens
        return len(self.tokens) - 1

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's log-probabilities."""
        wanted = self.options is not None and self.options.prompt_logprobs
        return range(self.num_scored_tokens, self.prompt_length - 1 if wanted else 0)

    def hash_blocks(self, count: int) -> list[bytes]:
        """At least `count` blocks' hashes, each of everything that its contents depend on."""
        hashes = self.block_hashes
        for start in range(len(hashes) * PAGE, count * PAGE, PAGE):
            parent = hashes[-1] if hashes else array("d", chain(*self.frequencies)).tobytes()
            tokens = array("i", self.tokens[start : start + PAGE]).tobytes()
            hashes.append(xxhash.xxh3_128_digest(parent + tokens))
        return hashes
