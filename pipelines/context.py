"""A running stage's view of the framework."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from shardwright.pipelines.dependencies import Dependencies
from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.staging import FinishedRank
from shardwright.system import files, resources
from shardwright.system.progress import Advance

_REPORT_SECONDS = 0.2


class Context:
    """The first argument of a stage's function."""

    def __init__(self, job: Job, rank: int, imported: dict[str, str]) -> None:
        self.inputs = job.inputs
        """The artifacts of the stages in `needs`, by name."""
        self.rank = rank
        self.ranks = job.ranks or 1
        self.output = job.staging.files / (f"rank-{rank}" if job.ranks else "")
        """The folder to write into."""
        self.scratch = job.staging.scratch / f"rank-{rank}"
        """A folder on the store's disk that is deleted afterwards."""
        self.threads = job.threads
        self.memory = job.memory
        """This process's share of the host budget, in bytes."""
        self.is_gated = job.stage.has_own_survey
        """Whether the runner will apply the gate of this module's survey to the metrics."""
        self._job = job
        self._status = Status(pid=os.getpid())
        self._dependencies = Dependencies(imports=imported)
        self._lock = threading.RLock()
        self._reported = 0.0
        self.output.mkdir(exist_ok=True)
        self.scratch.mkdir()
        self.report()

    def progress(self, total: float) -> Advance:
        """Announce `total` units of work. Call the result, from any thread, with the units done."""

        def advance(units: float) -> None:
            with self._lock:
                self._status.progress += units / total
                if time.monotonic() - self._reported > _REPORT_SECONDS:
                    self.report()

        return advance

    def watch(self, paths: Iterable[Path]) -> None:
        """Declare files outside the store: a change to one makes this artifact stale."""
        for path in paths:
            self._dependencies.watched[os.path.abspath(path)] = files.stamp(path)

    def write_files(
        self, writers: Mapping[str, Callable[[Path], Any]], at_once: int = 1
    ) -> dict[str, Any]:
        """Call each writer with the path of its file, unless an earlier attempt finished it.

        Returns what the writers returned, which must be fit for JSON.
        """

        def write(name: str) -> Any:
            if kept := self._job.staging.finished_file(self._stored_name(name)):
                return kept.result
            result = writers[name](self.output / name)
            self._dependencies.save(self._job.staging)
            self._job.staging.finish_file(self._stored_name(name), self._job.secrets.redact(result))
            return result

        with ThreadPoolExecutor(at_once) as pool:
            return dict(zip(writers, pool.map(write, writers), strict=True))

    def report(self) -> None:
        with self._lock:
            self._reported = time.monotonic()
            self._status.reports += 1
            self._status.peak_rss_bytes = resources.peak_rss()
            files.write_json(self._job.status_file(self.rank), self._status)

    def finish(self, metrics: dict[str, Any]) -> None:
        staging = self._job.staging
        self._dependencies.save(staging)
        names = [self._stored_name(name) for name in files.files_under(self.output)]
        for name in names:
            kept = staging.finished_file(name)
            if not (kept and kept.record.matches(staging.files / name)):
                staging.finish_file(name)
        metrics = self._job.secrets.redact(metrics)
        staging.finish_rank(self.rank, FinishedRank(names, metrics, self._dependencies.watched))
        self._status.progress = 1.0
        self._status.finished = True
        self.report()

    def _stored_name(self, name: str) -> str:
        return (self.output / name).relative_to(self._job.staging.files).as_posix()
