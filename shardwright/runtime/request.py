"""What is asked of an engine, and what it answers."""

import math
from dataclasses import dataclass, field, fields
from typing import Literal

from shardwright.system.errors import ShardwrightError

FinishReason = Literal["stop", "length", "error"]

_MOST_STOPS = 64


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
    """OpenAI's completion fields with OpenAI's defaults, and three more."""

    prompt: str | list[int]
    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: str | list[str] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_k: int = 0
    """0 or -1 keeps every token."""
    repetition_penalty: float = 1.0
    ignore_eos: bool = False

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def resolve(self) -> SamplingParams:
        return SamplingParams(
            **{one.name: getattr(self, one.name) for one in fields(SamplingParams)}
        )

    def check(self) -> None:
        ranges = {
            "max_tokens": (1, math.inf),
            "temperature": (0, 100),
            "top_p": (0, 1),
            "top_k": (-1, 2**31),
            "presence_penalty": (-100, 100),
            "frequency_penalty": (-100, 100),
            "repetition_penalty": (0.01, 100),
        }
        for name, (least, most) in ranges.items():
            if not least <= getattr(self, name) <= most:
                bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise ShardwrightError(f"{name} must be {bounds}, not {getattr(self, name)}.")
        if "" in self.stops or len(self.stops) > _MOST_STOPS:
            raise ShardwrightError(f"stop takes up to {_MOST_STOPS} strings, none of them empty.")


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
