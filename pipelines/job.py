"""What the runner hands to a stage's processes, and what they report back while they work."""

from dataclasses import dataclass, replace
from pathlib import Path

from shardwright.pipelines.graph import Stage
from shardwright.pipelines.staging import StagingDir
from shardwright.pipelines.store import Artifact
from shardwright.system.processes import IDLE_VARIABLE, Command, python_command


@dataclass(frozen=True)
class Job:
    stage: Stage
    inputs: dict[str, Artifact]
    staging: StagingDir
    search: tuple[Path, ...]
    ranks: int | None
    """None for a stage that is one process and writes to the top of its artifact."""
    pending: tuple[int, ...]
    hosts: tuple[str, ...]
    """That of each process, in the launcher's order."""
    threads: int
    memory: int
    number_variable: str | None
    idle_timeout: float | None
    stage_timeout: float | None

    @property
    def workers(self) -> int:
        return len(self.hosts)

    @property
    def file(self) -> Path:
        return self.staging.scratch / "job.json"

    def command(self) -> Command:
        """What each of its processes runs."""
        worker = python_command(
            "shardwright.pipelines.worker", str(self.file), threads=self.threads
        )
        patience = {IDLE_VARIABLE: str(self.idle_timeout or 0)}
        return replace(worker, environment={**worker.environment, **patience})

    def share(self, worker: int) -> tuple[int, ...]:
        """The ranks that one process does, in turn."""
        return self.pending[worker :: self.workers]

    def worker_of(self, rank: int) -> int:
        return self.pending.index(rank) % self.workers

    def status_file(self, rank: int) -> Path:
        return self.staging.scratch / f"rank-{rank}.status"


@dataclass
class Status:
    """One rank's latest word. Any change in it is a sign of life."""

    progress: float = 0.0
    peak_rss_bytes: int = 0
    pid: int = 0
    reports: int = 0
    finished: bool = False
    error: str | None = None
    killed: str | None = None
    """Who was, if it is a process that this rank started."""
