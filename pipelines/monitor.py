"""Running a job's processes while watching their memory and showing their progress."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil
from tqdm import tqdm

from shardwright.pipelines import failures
from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.launchers import HERE
from shardwright.system import files, mpi, processes
from shardwright.system.errors import ShardwrightError
from shardwright.system.processes import Command

_SAMPLE_SECONDS = 0.1
_TIMELINE_POINTS = 200
_BAR = "{desc:<10} {percentage:3.0f}%|{bar:30}| {elapsed}<{remaining}"


@dataclass
class Outcome:
    peak_rss_bytes: int = 0
    """The highest sum over the process tree, mapped pages included."""
    peak_process_rss_bytes: int = 0
    error: str | None = None
    timeline: list[tuple[float, int]] = field(default_factory=list)


def supervise(job: Job, command: Command, log: Path) -> Outcome:
    watch = _Watch(job)
    with processes.running(command, log) as process:
        watch.follow(process)
    outcome, statuses = watch.outcome, _statuses(job)
    for sizes in _own_peaks(job, statuses):
        watch.note(sizes)
    outcome.timeline = _thinned(outcome.timeline)
    files.flush(job.staging.journal)  # opening it ends a network file system's stale view of it
    if not outcome.error and (
        (process.returncode and not watch.only_launcher_left)
        or not all(map(job.staging.finished_rank, job.pending))
    ):
        evidence = failures.Evidence(
            process.returncode, log, statuses, watch.peaks, outcome.peak_rss_bytes
        )
        outcome.error = failures.explain(job, evidence)
    return outcome


class _Watch:
    def __init__(self, job: Job) -> None:
        self.outcome = Outcome()
        self.peaks: dict[int, int] = {}
        self.only_launcher_left = False
        self._job, self._started = job, time.monotonic()
        self._statuses: dict[int, Status] = {}
        self._heard = [self._started] * job.workers

    def follow(self, process: subprocess.Popen[bytes]) -> None:
        """Return when the process has ended, or when it should."""
        waiter = threading.Thread(target=process.wait, daemon=True)  # wakes us with no delay
        waiter.start()
        with _bar(self._job) as bar:
            waiter.join(_SAMPLE_SECONDS)
            while waiter.is_alive() and not (self._has_failed() or self._is_over(process.pid)):
                self._sample(process.pid)
                self._listen()
                self.outcome.error = self._timeout()
                bar.update(sum(min(one.progress, 1) for one in self._statuses.values()) - bar.n)
                waiter.join(_SAMPLE_SECONDS)

    def note(self, sizes: list[int]) -> None:
        outcome = self.outcome
        outcome.peak_rss_bytes = max(outcome.peak_rss_bytes, sum(sizes))
        outcome.peak_process_rss_bytes = max([outcome.peak_process_rss_bytes, *sizes])

    def _has_failed(self) -> bool:
        """A launcher does not always end the others when a rank on another host gives up."""
        return bool(self.outcome.error or any(one.error for one in self._statuses.values()))

    def _is_over(self, pid: int) -> bool:
        job = self._job
        if job.workers > 1 and set(job.hosts) == {HERE}:
            self.only_launcher_left = not failures.working(job, self._statuses) and (
                mpi.ranks_have_left(pid)
            )
        return self.only_launcher_left

    def _sample(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = {member.pid: member.memory_info().rss for member in processes.tree(pid)}
            self.note(list(sizes.values()))
            self.peaks |= {pid: max(size, self.peaks.get(pid, 0)) for pid, size in sizes.items()}
            moment = round(time.monotonic() - self._started, 2)
            self.outcome.timeline.append((moment, sum(sizes.values())))

    def _listen(self) -> None:
        for rank, status in _statuses(self._job).items():
            if status != self._statuses.get(rank):
                self._statuses[rank] = status
                self._heard[self._job.worker_of(rank)] = time.monotonic()

    def _timeout(self) -> str | None:
        job, now = self._job, time.monotonic()
        working = failures.working(job, self._statuses)
        if job.stage_timeout and now - self._started > job.stage_timeout:
            return failures.overdue(job, working)
        if not job.idle_timeout:
            return None
        silent = [r for r in working if now - self._heard[job.worker_of(r)] > job.idle_timeout]
        if silent or now - max(self._heard) > job.idle_timeout:  # or all done, and none leaves
            return failures.idle(job, silent)
        return None


def _own_peaks(job: Job, statuses: dict[int, Status]) -> Iterator[list[int]]:
    """What the processes report, host by host. On this one, their sum has been sampled."""
    peaks = [
        max((statuses[rank].peak_rss_bytes for rank in job.share(n) if rank in statuses), default=0)
        for n in range(job.workers)
    ]
    for host in set(job.hosts):
        sizes = [peak for peak, own in zip(peaks, job.hosts, strict=True) if own == host]
        yield [max(sizes)] if host == HERE else sizes


def _bar(job: Job) -> "tqdm[NoReturn]":
    pause = 0.5 if sys.stderr.isatty() else 20  # a log file gets few redraws
    return tqdm(
        desc=job.stage.name,
        total=len(job.pending),
        bar_format=_BAR,
        leave=False,
        delay=pause,
        mininterval=pause,
        miniters=0,
        smoothing=0,
    )


def _thinned(samples: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """The highest sample of each stretch, so that no peak is lost."""
    stride = len(samples) // _TIMELINE_POINTS + 1
    stretches = (samples[start : start + stride] for start in range(0, len(samples), stride))
    return [max(stretch, key=lambda sample: sample[1]) for stretch in stretches]


def _statuses(job: Job) -> dict[int, Status]:
    statuses = {}
    for rank in job.pending:
        with contextlib.suppress(ShardwrightError, OSError):  # not written yet, or just replaced
            statuses[rank] = files.read_json(job.status_file(rank), Status)
    return statuses
