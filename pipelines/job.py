"""What the runner hands to a stage's processes, and what they report back while they work."""

import itertools
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from shardwright.pipelines.graph import Stage
from shardwright.pipelines.staging import StagingDir
from shardwright.pipelines.store import Artifact
from shardwright.system import files
from shardwright.system.processes import IDLE_VARIABLE, Command, python_command
from shardwright.system.redaction import Secrets

_SETTINGS_VARIABLE = "SHARDWRIGHT_STAGE_SETTINGS_{}"
_CHUNK_LENGTH = 100_000  # Linux limits one variable to 128 KiB


@dataclass(frozen=True, kw_only=True)
class Job:
    """The stage's settings may hold secrets, so they reach its processes in their environment.

    Every launcher forwards that without a file or a command line. The rest is in `job.json`.
    """

    stage: Stage
    inputs: dict[str, Artifact]
    staging: StagingDir
    search: tuple[Path, ...]
    ranks: int | None
    """None for a stage that is one process and writes to the top of its artifact."""
    pending: tuple[int, ...]
    """The ranks that no earlier attempt finished."""
    hosts: tuple[str, ...]
    """The host of each process, in the launcher's order."""
    threads: int
    memory: int
    rank_variable: str | None
    idle_timeout: float | None
    stage_timeout: float | None
    secrets: Secrets

    @property
    def workers(self) -> int:
        return len(self.hosts)

    @property
    def file(self) -> Path:
        return self.staging.scratch / "job.json"

    def save(self) -> None:
        stage = replace(self.stage, settings={}, files=())
        files.write_json(self.file, replace(self, stage=stage, secrets=Secrets({})))

    def command(self) -> Command:
        """What each of its processes runs, after `save`."""
        settings = self.stage.settings
        text = json.dumps([settings, self.secrets.found_in(settings).values])
        environment = {
            _SETTINGS_VARIABLE.format(index): text[start : start + _CHUNK_LENGTH]
            for index, start in enumerate(range(0, len(text), _CHUNK_LENGTH))
        }
        environment[IDLE_VARIABLE] = str(self.idle_timeout or 0)
        worker = python_command(
            "shardwright.pipelines.worker", str(self.file), threads=self.threads
        )
        return replace(worker, environment={**worker.environment, **environment})

    @classmethod
    def load(cls, file: Path) -> "Job":
        """In a process of `command`. Its own children do not inherit the settings."""
        names = map(_SETTINGS_VARIABLE.format, itertools.count())
        chunks = map(os.environ.pop, itertools.takewhile(os.environ.__contains__, names))
        settings, values = json.loads("".join(chunks))
        # The values come along, as Open MPI gives other hosts only some of the variables.
        secrets = Secrets(Secrets.from_environment().values | values)
        job = files.read_json(file, cls)
        return replace(job, stage=replace(job.stage, settings=settings), secrets=secrets)

    def ranks_of(self, worker: int) -> tuple[int, ...]:
        """The ranks that one process does, in turn."""
        return self.pending[worker :: self.workers]

    def worker_of(self, rank: int) -> int:
        return self.pending.index(rank) % self.workers

    def status_file(self, rank: int) -> Path:
        return self.staging.scratch / f"rank-{rank}.status"


@dataclass
class Status:
    """One rank's latest report. Any change in it counts as a heartbeat."""

    progress: float = 0.0
    peak_rss_bytes: int = 0
    pid: int = 0
    reports: int = 0
    finished: bool = False
    error: str | None = None
    killed: str | None = None
    """The name of a process that this rank started, if it failed as that one was killed."""
