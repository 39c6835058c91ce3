"""The messages for a job that ended before its work was done."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.launchers import LOCAL_HOST
from shardwright.system import mpi, resources
from shardwright.system.errors import Killed, disk_full
from shardwright.system.exit_cause import ExitCause
from shardwright.system.resources import format_size

_FULL_BYTES = 1 << 18
_KEPT = "repeat the command: finished work is kept."


@dataclass(frozen=True)
class Evidence:
    cause: ExitCause
    statuses: Mapping[int, Status]
    peaks: Mapping[int, int]
    """The highest resident memory seen of each process on this host, by process id."""
    stage_peak: int


def explain(job: Job, evidence: Evidence) -> str:
    # On a full disk a rank cannot write down its error, and libraries word theirs in many ways.
    if resources.free_disk(job.staging.path) < _FULL_BYTES:
        return disk_full(job.staging.path.parents[1])
    for rank, status in evidence.statuses.items():
        if status.killed:
            return _killed(status.killed, _totals(evidence))
        if status.error:
            return f"rank {_label(job, rank)}: {status.error}" if job.ranks else status.error
    if evidence.cause.killed:
        return _killed(*_killed_process(job, evidence))
    mpi_never_started = job.workers > 1 and not (job.rank_variable or evidence.statuses)
    suspects = _subject(job, current_ranks(job, evidence.statuses))
    return str(evidence.cause.error(suspects, remedy=mpi.NO_START if mpi_never_started else ""))


def idle_timeout(job: Job, ranks: list[int]) -> str:
    return (
        f"{_subject(job, ranks)} hangs: it made no progress and used no processor time for "
        f"{job.idle_timeout:g} s. Raise launcher.idle_timeout if it was only waiting, and {_KEPT}"
    )


def stage_timeout(job: Job, ranks: list[int]) -> str:
    return (
        f"{_subject(job, ranks)} was still running after {job.stage_timeout:g} s. "
        f"Raise launcher.stage_timeout, or just {_KEPT}"
    )


def current_ranks(job: Job, statuses: Mapping[int, Status]) -> list[int]:
    """The rank that each process is running or will run next. Empty once all are finished."""
    finished = {rank for rank, status in statuses.items() if status.finished}
    left = ([r for r in job.ranks_of(worker) if r not in finished] for worker in range(job.workers))
    return [ranks[0] for ranks in left if ranks]


def _subject(job: Job, ranks: list[int]) -> str:
    if not (job.ranks and ranks):
        return "The process"
    return f"Rank {' or '.join(_label(job, rank) for rank in ranks)}"


def _label(job: Job, rank: int) -> str:
    host = job.hosts[job.worker_of(rank)]
    return str(rank) if host == LOCAL_HOST else f"{rank} on {host}"


def _killed_process(job: Job, evidence: Evidence) -> tuple[str, str]:
    """Who was killed, and a sentence on how much memory was in use."""
    statuses = evidence.statuses
    workers_by_pid = {status.pid: job.worker_of(rank) for rank, status in statuses.items()}
    worker = 0 if job.hosts == (LOCAL_HOST,) else evidence.cause.killed_rank(workers_by_pid)
    if worker is None:
        if evidence.cause.status == -signal.SIGKILL:
            return "The launcher", _totals(evidence)
        return _subject(job, current_ranks(job, statuses)), _totals(evidence)
    ranks = job.ranks_of(worker)
    rank = next((rank for rank in current_ranks(job, statuses) if rank in ranks), ranks[-1])
    if rank not in statuses:
        return _subject(job, [rank]), _totals(evidence)
    status = statuses[rank]
    if job.hosts[worker] != LOCAL_HOST:
        return _subject(job, [rank]), f"It had reached {format_size(status.peak_rss_bytes)}."
    peak = max(status.peak_rss_bytes, evidence.peaks.get(status.pid, 0))
    whole = format_size(max(peak, evidence.stage_peak))
    return _subject(job, [rank]), f"It had reached {format_size(peak)}, and the stage {whole}."


def _totals(evidence: Evidence) -> str:
    largest = format_size(max(evidence.peaks.values(), default=0))
    return f"The stage had reached {format_size(evidence.stage_peak)}, {largest} in one process."


def _killed(name: str, memory: str) -> str:
    return f"{Killed(name)} {memory} Set memory.host below what the machine has free and {_KEPT}"
