"""Rotary position embeddings: their settings, and the frequencies that follow from them."""

import math
from dataclasses import dataclass
from typing import Literal

from shardwright.models.sizes import Positive, Size

RopeType = Literal[
    "default", "linear", "dynamic", "llama3", "yarn", "longrope", "stepped_ntk", "proportional"
]
"""`stepped_ntk` is dynamic NTK that changes only when the length doubles."""


@dataclass(frozen=True)
class QueryScaling:
    """Attention temperature: a query is multiplied by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: Size


@dataclass(frozen=True, kw_only=True)
class Rope:
    """The names are those of transformers' `rope_parameters`, where it has them."""

    dim: int
    """How many of a head's features rotate."""
    rope_theta: Positive
    original_max_position_embeddings: int
    rope_type: RopeType = "default"
    factor: Positive = 1.0
    attention_factor: float = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    partial_rotary_factor: Positive = 1.0
    """Proportional rope spans the whole head, and only this share of its pairs turn."""
    query_scaling: QueryScaling | None = None
    logn: bool = False
    """Queries past the trained length grow with the logarithm of their position."""

    def frequencies(self, length: int) -> tuple[float, ...]:
        """Radians per position for each pair of features, in a sequence of `length` tokens."""
        base = self.rope_theta * self._stretch(length) ** (self.dim / max(self.dim - 2, 1))
        plain = [base ** (-pair / self.dim) for pair in range(0, self.dim, 2)]
        return tuple(f / self._slowdown(pair, f, length) for pair, f in enumerate(plain))

    def _stretch(self, length: int) -> float:
        excess = max(length / self.original_max_position_embeddings, 1.0)
        if self.rope_type == "dynamic":
            return self.factor * (excess - 1) + 1
        if self.rope_type == "stepped_ntk":
            return float(2 ** math.ceil(math.log2(excess) + 1) - 1)
        return 1.0

    def _slowdown(self, pair: int, frequency: float, length: int) -> float:
        trained = self.original_max_position_embeddings
        match self.rope_type:
            case "linear":
                return self.factor
            case "proportional":
                turning = int(self.partial_rotary_factor * self.dim // 2)
                return self.factor if pair < turning else math.inf
            case "longrope":
                return (self.long_factor if length > trained else self.short_factor)[pair]
            case "llama3":
                turns = trained * frequency / math.tau
                kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
            case "yarn":
                kept = 1 - _ramp(pair, *self._yarn_band())
            case _:
                return 1.0
        return 1 / (kept + (1 - kept) / self.factor)

    def _yarn_band(self) -> tuple[float, float]:
        """The pairs that turn `beta_fast` and `beta_slow` times over the trained length."""
        low, high = (
            self.dim
            / 2
            * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, self.dim - 1)


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low or 0.001), 0.0), 1.0)
