"""Judging one part of the engine against the reference, for each way that its tokens ran."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.formats.floats import Array
from shardwright.validation.rounding import Rounding
from shardwright.validation.traces import DECODING, PREFILL, Circumstances

_NOISE_FACTOR = 3.0
_FLOAT32_ERROR = 2e-4
_ROPE_ERROR = 2e-7  # radians for each position: an angle is a float32
_RMS_OF_ROUNDOFF = 0.43
_DRIFT_SHARE = 1 / 3  # of the noise. Errors that all tokens share should average out below it.
_TINY, _HUGE = 1e-30, 1e18
_PHASES = PREFILL, DECODING


class Finding(NamedTuple):
    error: float
    limit: float
    when: str
    """Completes "... is off by so much"."""
    head: int = 0

    @property
    def ratio(self) -> float:
        return self.error / self.limit


@dataclass(frozen=True)
class Verdict:
    by_phase: dict[str, Finding]
    closest: Finding
    """The one that is nearest to its limit, or furthest past it."""
    fault: Finding | None
    """If a limit is passed: the finding that says best when."""


@dataclass
class Comparison:
    """Errors are relative to the size of what the part computes, token by token."""

    rounding: Rounding
    heads: int | None = None
    """If the features are a mixer's heads, each is judged on its own."""
    _tokens: list[Circumstances] = field(default_factory=list)
    _squares: list[Tensor] = field(default_factory=list)
    _products: Tensor | float = 0.0
    _sums: Tensor | float = 0.0

    def add(
        self,
        engine: Tensor,
        exact: Tensor,
        rounded: Tensor,
        tokens: Sequence[Circumstances],
        base: Tensor | None = None,
    ) -> None:
        """All are [tokens, features]. `base` is what the part only passes on, as a residual."""
        if not tokens:
            return
        signal = exact if base is None else exact - base
        error, noise = engine - exact, rounded - exact
        squares = torch.stack(
            [
                torch.linalg.vector_norm(one.unflatten(1, (self.heads or 1, -1)), dim=-1)
                for one in (error, noise, signal, exact)
            ]
        )
        squares = squares.double().square()
        # Storing the result rounds it once more. A few huge features would make a sample erratic.
        squares[3] *= (_RMS_OF_ROUNDOFF * self.rounding.unit_roundoff) ** 2
        self._tokens += tokens
        self._squares.append(squares.cpu())
        whole = squares.sum(2)
        ratio = ((whole[1] + whole[3]) / (whole[2] + _TINY)).median()
        sizes = (
            torch.maximum((whole[2] + whole[2].median()) / 2, whole[3] / (ratio + _TINY)) + _TINY
        )
        weights = sizes.rsqrt().float()
        self._sums = self._sums + torch.stack([weights @ error, weights @ noise]).cpu()
        products = [torch.linalg.vecdot(one, signal).double() / sizes for one in (error, noise)]
        self._products = self._products + torch.stack(products).sum(1).cpu()

    def verdict(self) -> Verdict | None:
        """None if it was given no token."""
        if not self._tokens:
            return None
        error, noise, signal, stored = torch.cat(self._squares, 1).numpy()
        noise = noise + stored
        sizes = (signal + np.median(signal, axis=0)) / 2 + _TINY
        # A token whose residual stream is huge beside the part's output tells little.
        sizes = np.maximum(sizes, stored / (np.median(noise / sizes, axis=0) + _TINY))
        error, noise = np.nan_to_num(error / sizes, nan=_HUGE), np.nan_to_num(noise / sizes)
        groups = self._groups()
        findings = {when: self._judge(error, noise, rows, when) for when, rows in groups.items()}
        by_phase = {one: findings[f"in {one}"] for one in _PHASES if f"in {one}" in findings}
        worst = int(error.max(1).argmax())
        single = self._judge(error, noise, [worst], _single(self._tokens[worst]))
        drifts = self._drifts(float(np.sqrt(noise.mean())))
        closest = max((*findings.values(), single, *drifts), key=lambda finding: finding.ratio)
        if closest.ratio <= 1:
            return Verdict(by_phase, closest, None)

        is_wrong = error[:, closest.head] > _NOISE_FACTOR**2 * noise[:, closest.head].mean()

        def fit(finding: Finding) -> float:
            """How well its group matches the tokens that are wrong (the Jaccard index)."""
            rows = groups[finding.when]
            shared = int(is_wrong[rows].sum())
            overlap = shared / (int(is_wrong.sum()) + len(rows) - shared)
            return overlap * (0.8 if "step" in finding.when else 1)  # a size is seldom the cause

        failed = (finding for finding in findings.values() if finding.ratio > 1)
        return Verdict(by_phase, closest, max(failed, key=fit, default=closest))

    @property
    def _floor(self) -> float:
        return max(self.rounding.unit_roundoff, _FLOAT32_ERROR)

    def _groups(self) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for row, token in enumerate(self._tokens):
            step = f"in {token.phase} in a step of {token.step_tokens} token"
            groups[f"in {token.phase}"].append(row)
            groups[step + "s" * (token.step_tokens > 1)].append(row)
            for situation in token.situations:
                groups[f"in {token.phase} {situation}"].append(row)
        if all(f"in {phase}" in groups for phase in _PHASES):
            groups[f"in {PREFILL} and in {DECODING}"] = list(range(len(self._tokens)))
        return groups

    def _judge(self, error: Array, noise: Array, rows: list[int], when: str) -> Finding:
        """Noise has a long tail, so any group may hold one token as noisy as the noisiest."""
        usual = np.maximum(noise[rows].mean(0), noise.mean(0))
        limits = _NOISE_FACTOR * np.sqrt(usual + noise.max() / len(rows)) + self._floor
        if self.heads:
            limits += _ROPE_ERROR * max(self._tokens[row].position for row in rows)
        errors = np.sqrt(error[rows].mean(0))
        head = int((errors / limits).argmax())
        return Finding(float(errors[head]), float(limits[head]), when, head)

    def _drifts(self, noise: float) -> Iterator[Finding]:
        """A wrong scale or a lost bias adds up over the tokens, where 8-bit rounding does not."""
        if self.heads:
            return
        count = len(self._tokens)
        by_chance = _DRIFT_SHARE * noise, _NOISE_FACTOR * noise / count**0.5
        for when, sums in (
            ("in its scale", torch.as_tensor(self._products).abs()),
            ("as an offset", torch.as_tensor(self._sums).norm(dim=1)),
        ):
            engine, rounded = (sums / count).nan_to_num().tolist()
            limit = math.hypot(_NOISE_FACTOR * rounded, *by_chance) + 2 * self._floor
            yield Finding(engine, limit, f"{when}, on all tokens")


def _single(token: Circumstances) -> str:
    return f"in {token.phase}, at position {token.position} in a step of {token.step_tokens}"
