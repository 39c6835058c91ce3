"""What is asked of an engine, and what it answers."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from shardwright.system.errors import ShardwrightError

FinishReason = Literal["stop", "length", "error"]

_MOST_STOPS = 64
_RANGES = {
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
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

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Request:
    """OpenAI's completion fields, and three more.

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
        integers: dict[str, Any] = {}
        for name in ("max_tokens", "top_k", "seed"):
            if (value := getattr(self, name)) is not None:
                if value % 1 != 0:
                    raise ShardwrightError(f"{name} must be a whole number, not {value}.")
                integers[name] = int(value)
        return replace(self, **integers)


FIELDS = frozenset(field.name for field in fields(Request))


@dataclass
class Completion:
    """A whole answer, or the part of one that a stream adds."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Of each token under the model's own distribution, before penalties and temperature."""
    finish_reason: FinishReason | None = None
    error: str | None = None
