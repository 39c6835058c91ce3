"""The record of a run: its `result.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwright.system import files
from shardwright.system.redaction import Secrets

RESULT = "result.json"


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


@dataclass(frozen=True)
class Origin:
    """How a run was asked for."""

    directory: Path | None = None
    """The working folder, which the config's paths are relative to."""
    search: tuple[Path, ...] = ()
    overrides: tuple[str, ...] = ()
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each config group."""
    sweep: str | None = None
    """The same for all the jobs of one command."""
    job: int | None = None


@dataclass
class RunRecord:
    format: Literal[1] = 1
    status: Literal["ok", "failed", "running"] = "running"
    error: str | None = None
    stages: dict[str, StageRecord] = field(default_factory=dict)
    started: str | None = None
    origin: Origin = field(default_factory=Origin)
    config: dict[str, Any] = field(default_factory=dict)
    seeds: dict[str, int] = field(default_factory=dict)
    memory_budget_bytes: int | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    software: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """The digests of the stages' `files`, by STAGE/NAME."""

    def save(self, folder: Path, secrets: Secrets) -> None:
        files.write_json(folder / RESULT, secrets.redact(files.json_values(self)))

    def metrics(self, stage: str) -> dict[str, Any]:
        return self.stages[stage].metrics if stage in self.stages else {}
