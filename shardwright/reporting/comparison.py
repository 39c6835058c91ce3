"""The figures of several runs side by side, and which of them are the best trade-offs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardwright.reporting.labels import labels
from shardwright.reporting.record import BuildRecord
from shardwright.reporting.runs import Run
from shardwright.system.resources import format_size


@dataclass(frozen=True)
class Figure:
    key: str
    title: str
    read: Callable[[BuildRecord], object]
    show: Callable[[float], str]

    def of(self, record: BuildRecord) -> float | None:
        """A user's stage may bear a built-in name, and report anything."""
        value = self.read(record)
        return value if isinstance(value, int | float) and 0 <= value < 1e300 else None


def _metric(stage: str, key: str, title: str, pattern: str) -> Figure:
    return Figure(key, title, lambda record: record.metrics(stage).get(key), pattern.format)


def _weight_bytes(record: BuildRecord) -> int | None:
    try:
        parts = record.metrics("shard").get("ranks") or [record.metrics("export")]
        return sum(int(part["bytes"]) for part in parts)
    except (KeyError, TypeError, ValueError):
        return None


def _peak(record: BuildRecord) -> int | None:
    return max((stage.peak_rss_bytes for stage in record.stages.values()), default=0) or None


def _seconds(record: BuildRecord) -> float | None:
    return round(sum(stage.seconds for stage in record.stages.values()), 3) or None


def show_size(size: float) -> str:
    return f"{size / 1e6:.2g} MB" if size < 1e7 else format_size(size)


KL = _metric("validate", "kl", "KL", "{:.4f}")
SPEED = _metric("benchmark", "tokens_per_second", "tokens/s", "{:,.1f}")
SIZE = Figure("weight_bytes", "weights", _weight_bytes, show_size)
PERPLEXITY = _metric("validate", "perplexity", "perplexity", "{:,.2f}")
FIGURES = (
    PERPLEXITY,
    _metric("validate", "reference_perplexity", "in float", "{:,.2f}"),
    KL,
    _metric("validate", "top1_agreement", "top-1", "{:.1%}"),
    SPEED,
    _metric("benchmark", "first_token_ms", "first token", "{:,.0f} ms"),
    SIZE,
    Figure("peak_rss_bytes", "peak memory", _peak, show_size),
    Figure("seconds", "time", _seconds, "{:,.1f} s".format),
)


def _same_test(record: BuildRecord) -> Hashable:
    quality = record.metrics("validate")
    return repr([record.source and record.source.name, quality.get("text"), quality.get("tokens")])


def _same_timing(record: BuildRecord) -> Hashable:
    keys = ("device", "batch_size", "input_tokens", "output_tokens")
    case = [record.metrics("benchmark").get(key) for key in keys]
    machine = [record.hardware.get(key) for key in ("cpu", "cores")]
    return repr([_same_test(record), case, machine])


@dataclass(frozen=True)
class TradeOff:
    """Quality, as KL from the float model, against another figure."""

    name: str
    figure: Figure
    more_is_better: bool
    group: Callable[[BuildRecord], Hashable]
    """Only runs that agree on this are compared."""
    apart: str

    def costs(self, record: BuildRecord) -> tuple[float, float] | None:
        """Rounded, so that noise in the last digits makes no run the best."""
        kl, other = KL.of(record), self.figure.of(record)
        if record.status != "ok" or kl is None or other is None:
            return None
        return round(kl, 4), float(f"{-other if self.more_is_better else other:.3g}")

    def groups(self, runs: Sequence[Run]) -> list[dict[int, tuple[float, float]]]:
        """The costs of the runs that can be compared with each other, by their positions."""
        groups: dict[Hashable, dict[int, tuple[float, float]]] = {}
        for position, run in enumerate(runs):
            if costs := self.costs(run.record):
                groups.setdefault(self.group(run.record), {})[position] = costs
        return list(groups.values())


TRADE_OFFS = (
    TradeOff("speed", SPEED, True, _same_timing, "model, validation text, machine or benchmark"),
    TradeOff("size", SIZE, False, _same_test, "model or validation text"),
)


@dataclass(frozen=True)
class Row:
    number: int
    label: str
    run: Run
    best_for: tuple[str, ...]

    def shown(self, figure: Figure) -> str:
        value = figure.of(self.run.record)
        return "" if value is None else figure.show(value)


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    notes: list[str]


def compare(runs: Sequence[Run]) -> Comparison:
    groups = {trade.name: trade.groups(runs) for trade in TRADE_OFFS}
    best = {
        name: {n for group in found for n in _unbeaten(group)} for name, found in groups.items()
    }
    names = labels([run.record for run in runs])
    rows = [
        Row(number, names[n], run, tuple(name for name in best if n in best[name]))
        for n, (number, run) in enumerate(zip(_numbers(runs), runs, strict=True))
    ]
    notes = [
        f"For {trade.name}, runs with another {trade.apart} are compared apart: "
        + " | ".join(", ".join(str(rows[n].number) for n in group) for group in groups[trade.name])
        for trade in TRADE_OFFS
        if len(groups[trade.name]) > 1
    ]
    return Comparison(rows, notes)


def _numbers(runs: Sequence[Run]) -> Sequence[int]:
    """The jobs of one sweep keep their numbers."""
    jobs = [job for run in runs if (job := run.record.origin.job) is not None]
    return jobs if len(set(jobs)) == len(runs) else range(len(runs))


def _unbeaten(group: Mapping[int, tuple[float, float]]) -> list[int]:
    """The Pareto front. A group of one has none."""
    rivals = set(group.values())
    return [
        position
        for position, own in group.items()
        if len(group) > 1
        and not any(other[0] <= own[0] and other[1] <= own[1] for other in rivals - {own})
    ]


def printable(text: Any) -> str:
    """Text from a record, on one line and with nothing that a terminal would obey."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))
