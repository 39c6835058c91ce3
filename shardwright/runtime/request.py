"""What is asked of an engine, and what it answers."""

import math
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, Self

from shardwright.system.errors import ShardwrightError

FinishReason = Literal["stop", "length", "error"]

_MOST_STOPS = 64
_MOST_TOP_LOGPROBS = 20  # OpenAI's
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "min_tokens": (0, math.inf),
    "top_logprobs": (0, _MOST_TOP_LOGPROBS),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True)
class SamplingParams:
    """A request's settings with none left out. The defaults are OpenAI's."""

    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    min_p: float = 0.0

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    """OpenAI's completion fields, and some of vLLM's.

    A field that is None gets the value in the model's generation config, or else OpenAI's default.
    """

    prompt: str | list[int]
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_k: int | None = None
    """0 or -1 keeps every token."""
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    _: KW_ONLY
    min_p: float | None = None
    min_tokens: int = 0
    """Nothing but `max_tokens` or a complete `response_format` ends the answer before this."""
    stop_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    skip_special_tokens: bool = True
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    response_format: dict[str, Any] | None = None
    """As OpenAI's, or of the type "regex" or "choice". It binds the whole text."""

    # `chat.prepare` and `Prompts.admit` set these. They are no fields of a JSON request.
    grammar: str | None = field(default=None, repr=False)
    """In llguidance's JSON form. It takes the place of `response_format`."""
    kept_special_tokens: tuple[int, ...] = field(default=(), repr=False)
    """Those that stay in the text, since a reply is parsed by them."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def with_defaults(self, **defaults: Any) -> Self:
        left_out = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **left_out)

    def resolve(self) -> SamplingParams:
        given = {one.name: getattr(self, one.name) for one in fields(SamplingParams)}
        return SamplingParams(**{name: value for name, value in given.items() if value is not None})

    def checked(self) -> Self:
        """Refuse a value that is out of range. A whole number such as 4.0 becomes an integer."""
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise ShardwrightError(f"{name} must be {bounds}, not {value}.")
        if "" in self.stops or len(self.stops) > _MOST_STOPS:
            raise ShardwrightError(f"stop takes up to {_MOST_STOPS} strings, none of them empty.")
        if len(self.stop_token_ids or ()) > _MOST_STOPS:
            raise ShardwrightError(f"stop_token_ids takes up to {_MOST_STOPS} ids.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ShardwrightError(f"min_tokens is above max_tokens, which is {self.max_tokens}.")
        integers: dict[str, Any] = {}
        for name in ("max_tokens", "min_tokens", "top_k", "top_logprobs", "seed"):
            if (value := getattr(self, name)) is not None:
                if value % 1 != 0:
                    raise ShardwrightError(f"{name} must be a whole number, not {value}.")
                integers[name] = int(value)
        return replace(self, **integers)


FIELDS = frozenset(field.name for field in fields(Request)) - {"grammar", "kept_special_tokens"}


@dataclass
class Completion:
    """A whole answer, or the part of one that a stream adds."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Of each token under the model's own distribution, before penalties and temperature."""
    finish_reason: FinishReason | None = None
    error: str | None = None
    top_logprobs: list[dict[int, float]] | None = None
    """If asked for: for each token, the likeliest ones in its place, best first."""
    prompt_logprobs: list[float] | None = None
    """If asked for: of each prompt token but the first. A stream's first piece has them."""
    prompt_top_logprobs: list[dict[int, float]] | None = None

    def extend(self, delta: "Completion") -> None:
        """Add a stream's next piece."""
        self.text += delta.text
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.finish_reason = delta.finish_reason
        if self.top_logprobs is not None:
            self.top_logprobs += delta.top_logprobs or ()
