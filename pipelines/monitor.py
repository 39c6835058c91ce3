"""Running a job's processes while watching their memory and showing their progress."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil
from tqdm import tqdm

from shardwright.pipelines import failures
from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.launchers import LOCAL_HOST
from shardwright.system import files, processes
from shardwright.system.errors import ShardwrightError
from shardwright.system.processes import Command, SupervisedProcess

_SAMPLE_SECONDS = 0.1
_FORWARDING_SECONDS = 2  # for a launcher to pass on the traceback of a rank that has failed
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
    monitor = _Monitor(job)
    with (
        log.open("ab", buffering=0) as output,
        SupervisedProcess(command, log=output, secrets=job.secrets) as process,
    ):
        monitor.follow(process)
        cause = process.stop()
    outcome = monitor.outcome
    statuses = _statuses(job)
    for sizes in _reported_peaks(job, statuses):
        monitor.note(sizes)
    outcome.timeline = _downsampled(outcome.timeline)
    files.flush(job.staging.journal)  # opening it ends a network file system's stale view of it
    succeeded = cause.status == 0 and all(map(job.staging.finished_rank, job.pending))
    if not (succeeded or outcome.error):
        evidence = failures.Evidence(cause, statuses, monitor.peaks, outcome.peak_rss_bytes)
        outcome.error = failures.explain(job, evidence)
    return outcome


class _Monitor:
    def __init__(self, job: Job) -> None:
        self.outcome = Outcome()
        self.peaks: dict[int, int] = {}
        self._job = job
        self._started = time.monotonic()
        self._statuses: dict[int, Status] = {}
        self._last_heartbeat = [self._started] * job.workers

    def follow(self, process: SupervisedProcess) -> None:
        """Return when the process has ended, a rank has failed, or a timeout has passed."""
        finished = False
        with _bar(self._job) as bar:
            while not (process.wait(_SAMPLE_SECONDS, ranks_finished=finished) or self._failed()):
                self._sample(process.pid)
                self._read_statuses()
                self.outcome.error = self._timeout()
                bar.update(sum(min(one.progress, 1) for one in self._statuses.values()) - bar.n)
                finished = not failures.current_ranks(self._job, self._statuses)
        if self._failed() and not self.outcome.error:
            process.wait(_FORWARDING_SECONDS)

    def note(self, sizes: list[int]) -> None:
        outcome = self.outcome
        outcome.peak_rss_bytes = max(outcome.peak_rss_bytes, sum(sizes))
        outcome.peak_process_rss_bytes = max([outcome.peak_process_rss_bytes, *sizes])

    def _failed(self) -> bool:
        """A launcher does not always end the others when a rank on another host gives up."""
        return bool(self.outcome.error or any(one.error for one in self._statuses.values()))

    def _sample(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = {member.pid: member.memory_info().rss for member in processes.tree(pid)}
            self.note(list(sizes.values()))
            self.peaks |= {pid: max(size, self.peaks.get(pid, 0)) for pid, size in sizes.items()}
            moment = round(time.monotonic() - self._started, 2)
            self.outcome.timeline.append((moment, sum(sizes.values())))

    def _read_statuses(self) -> None:
        for rank, status in _statuses(self._job).items():
            if status != self._statuses.get(rank):
                self._statuses[rank] = status
                self._last_heartbeat[self._job.worker_of(rank)] = time.monotonic()

    def _timeout(self) -> str | None:
        job = self._job
        now = time.monotonic()
        working = failures.current_ranks(job, self._statuses)
        if job.stage_timeout and now - self._started > job.stage_timeout:
            return failures.stage_timeout(job, working)
        if not job.idle_timeout:
            return None
        quiet = [now - heard > job.idle_timeout for heard in self._last_heartbeat]
        silent = [rank for rank in working if quiet[job.worker_of(rank)]]
        if silent or all(quiet):  # all ranks may have finished, and then hang as they exit
            return failures.idle_timeout(job, silent)
        return None


def _reported_peaks(job: Job, statuses: dict[int, Status]) -> Iterator[list[int]]:
    """Each process's own peak RSS, by host. For this host, whose sum we sample, the largest."""
    peaks = [0] * job.workers
    for rank, status in statuses.items():
        worker = job.worker_of(rank)
        peaks[worker] = max(peaks[worker], status.peak_rss_bytes)
    for host in set(job.hosts):
        sizes = [peak for peak, own in zip(peaks, job.hosts, strict=True) if own == host]
        yield [max(sizes)] if host == LOCAL_HOST else sizes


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


def _downsampled(samples: list[tuple[float, int]]) -> list[tuple[float, int]]:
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
