"""Where things go in the page's charts. The template draws them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shardwright.pipelines.records import StageRecord
from shardwright.reporting.comparison import KL, SIZE, Comparison, Row, TradeOff, show_size
from shardwright.reporting.record import BuildRecord

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """From zero to a round number, over a stretch of pixels."""

    step: float
    steps: int
    start: float
    end: float

    @classmethod
    def reaching(cls, most: float, start: float, end: float) -> "Axis":
        most = max(most, 1e-3)
        power = 10.0 ** math.floor(math.log10(most / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if most <= 5.001 * power * factor)
        return cls(step, math.ceil(most / step), start, end)

    def at(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * value / (self.step * self.steps), 1)

    def ticks(self, show: Callable[[float], str]) -> list[tuple[float, str]]:
        values = (self.step * n for n in range(self.steps + 1))
        return [(self.at(value), show(value) if value else "0") for value in values]


@dataclass(frozen=True)
class Mark:
    row: Row
    point: Point
    badge: Point
    """Where its number is written, clear of the others."""
    best: bool


@dataclass(frozen=True)
class Scatter:
    trade: TradeOff
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    frontiers: list[list[Point]]


_BADGE = 21  # pixels between two numbers


def scatter(comparison: Comparison, trade: TradeOff) -> Scatter | None:
    rows = comparison.rows
    groups = trade.groups([row.run for row in rows])
    records = {n: rows[n].run.record for group in groups for n in group}
    values = {n: (trade.figure.of(one) or 0, KL.of(one) or 0) for n, one in records.items()}
    if not values:
        return None
    across, down = zip(*values.values(), strict=True)
    x, y = Axis.reaching(1.05 * max(across), 60, 500), _LogAxis.around(down, 40, 270)
    points = {n: (x.at(value), y.at(kl)) for n, (value, kl) in values.items()}
    best = {n for n in points if trade.name in rows[n].best_for}
    marks: list[Mark] = []
    for n in sorted(points, key=lambda n: n not in best):
        marks.append(Mark(rows[n], points[n], _free_place(points[n], marks), n in best))
    frontiers = [sorted(points[n] for n in group if n in best) for group in groups]
    show = show_size if trade.figure is SIZE else "{:,g}".format
    return Scatter(trade, x.ticks(show), y.ticks(), marks, frontiers)


@dataclass(frozen=True)
class _LogAxis:
    """Whole powers of ten. KL spans several, and anything under 0.0001 is noise."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_LogAxis":
        low = math.floor(_power(min(values)))
        return cls(low, max(low + 1, math.ceil(_power(max(values)))), start, end)

    def at(self, value: float) -> float:
        share = (_power(value) - self.low) / (self.high - self.low)
        return round(self.start + (self.end - self.start) * share, 1)

    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.low, self.high + 1)
        return [(self.at(10.0**n), f"{'≤' if n == -4 else ''}{10.0**n:g}") for n in powers]


def _power(value: float) -> float:
    return math.log10(value) if value > 1e-4 else -4


def _free_place(point: Point, marks: Sequence[Mark]) -> Point:
    turns = [math.pi * n / 4 for n in (2, 6, 1, 3, 5, 7, 0, 4)]
    around = (
        (round(point[0] + reach * math.cos(turn), 1), round(point[1] + reach * math.sin(turn), 1))
        for reach in (0, 28, 50)
        for turn in turns
    )
    free = (
        place
        for place in around
        if place[1] > _BADGE / 2 and all(math.dist(place, mark.badge) >= _BADGE for mark in marks)
    )
    return next(free, point)


WIDTH, _GUTTER = 1040, 64
_NODE_HEIGHT, _GAP = 44, 22


@dataclass(frozen=True)
class Node:
    name: str
    stage: StageRecord
    x: float
    y: float


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    edges: list[tuple[Point, Point]]
    node_width: float
    height: float


def graph(stages: Mapping[str, StageRecord]) -> Graph:
    """A column for each depth. An arrow that a longer path implies is left out."""
    depth: dict[str, int] = {}
    before: dict[str, set[str]] = {}
    direct: dict[str, list[str]] = {}
    for name, stage in stages.items():
        needs = [need for need in stage.needs if need in depth]
        implied = {earlier for need in needs for earlier in before[need]}
        direct[name] = [need for need in needs if need not in implied]
        before[name], depth[name] = (
            implied | {*needs},
            max((depth[n] + 1 for n in needs), default=0),
        )
    pitch, nodes, filled = _pitch(max(depth.values()) + 1), {}, dict.fromkeys(depth.values(), 0)
    for name, column in depth.items():
        top = 2 + filled[column] * (_NODE_HEIGHT + 10)
        nodes[name] = Node(name, stages[name], _GUTTER + column * pitch, top)
        filled[column] += 1
    width, middle = pitch - _GAP, _NODE_HEIGHT / 2
    edges = [
        ((nodes[need].x + width, nodes[need].y + middle), (node.x, node.y + middle))
        for node in nodes.values()
        for need in direct[node.name]
    ]
    return Graph(list(nodes.values()), edges, width, max(filled.values()) * (_NODE_HEIGHT + 10))


@dataclass(frozen=True)
class Panel:
    name: str
    stage: StageRecord
    x: float
    line: list[Point]
    peak: float
    over_budget: bool


@dataclass(frozen=True)
class Timeline:
    panels: list[Panel]
    panel_width: float
    ticks: list[tuple[float, str]]
    budget: float | None
    """Its height, if it is on the chart."""


def timeline(record: BuildRecord, highest_peak: int) -> Timeline | None:
    """A panel for each stage, with its own time axis. `highest_peak` keeps runs on one scale."""
    if not any(stage.peak_rss_bytes for stage in record.stages.values()):
        return None
    budget = record.memory_budget_bytes or math.inf
    near = budget <= 4 * highest_peak  # a farther budget would flatten every curve
    y = Axis.reaching(max(highest_peak, budget if near else 0), 140, 22)
    pitch, panels = _pitch(len(record.stages)), []
    for column, (name, stage) in enumerate(record.stages.items()):
        left, samples = _GUTTER + column * pitch, [(0.0, 0), *stage.memory_timeline]
        scale = (pitch - _GAP) / max(samples[-1][0], 0.01)
        line = [(round(left + time * scale, 1), y.at(size)) for time, size in samples]
        peak = stage.peak_rss_bytes
        panels.append(Panel(name, stage, left, line, y.at(peak), peak > budget))
    return Timeline(panels, pitch - _GAP, y.ticks(show_size), y.at(budget) if near else None)


def _pitch(columns: int) -> float:
    return round((WIDTH - _GUTTER + _GAP - 2) / max(columns, 7), 1)
