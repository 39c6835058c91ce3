"""The record of a run: its `result.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwright.pipelines.system import files


@dataclass
class StageRecord:
    status: Literal["ran", "cached", "skipped", "failed"]
    seconds: float = 0.0
    peak_rss_bytes: int = 0
    peak_process_rss_bytes: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None
    artifact: Path | None = None
    digest: str | None = None
    needs: tuple[str, ...] = ()
    memory_timeline: list[tuple[float, int]] = field(default_factory=list)
    """Seconds since the stage's processes started, and the sum of their resident memory then."""


@dataclass
class RunRecord:
    format: Literal[1] = 1
    status: Literal["ok", "failed", "running"] = "running"
    error: str | None = None
    engine: Path | None = None
    stages: dict[str, StageRecord] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        files.write_json(folder / "result.json", self)
