"""What the runner hands to a stage's processes, and what they report back while they work."""

from dataclasses import dataclass
from pathlib import Path

from shardwright.pipelines.draft import Draft
from shardwright.pipelines.graph import Stage
from shardwright.pipelines.store import Artifact


@dataclass(frozen=True)
class Job:
    stage: Stage
    inputs: dict[str, Artifact]
    draft: Draft
    search: tuple[Path, ...]
    ranks: int | None
    """None for a stage that is one process and writes to the top of its artifact."""
    pending: tuple[int, ...]
    workers: int
    threads: int
    memory: int

    @property
    def file(self) -> Path:
        return self.draft.scratch / "job.json"

    def status_file(self, rank: int) -> Path:
        return self.draft.scratch / f"rank-{rank}.status"


@dataclass
class Status:
    """One rank's latest word."""

    progress: float = 0.0
    peak_rss_bytes: int = 0
    error: str | None = None
