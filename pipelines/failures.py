"""Why a job ended before its work was done, in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.launchers import HERE
from shardwright.system import exit_cause, mpi, processes, resources
from shardwright.system.errors import Killed, disk_full
from shardwright.system.resources import format_size

_FULL_BYTES = 1 << 18
_KEPT = "repeat the command: finished work is kept."


@dataclass(frozen=True)
class Evidence:
    code: int
    log: Path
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
    output = evidence.log.read_text(errors="replace")
    if exit_cause.was_killed(evidence.code, output):
        return _killed(*_victim(job, evidence, output))
    remedy = f" {mpi.NO_START}" * (
        job.workers > 1 and not (job.number_variable or evidence.statuses)
    )
    ending = f"{who(job, working(job, evidence.statuses))} {processes.ending(evidence.code)}."
    return f"{ending}{remedy}\n{processes.last_lines(evidence.log)}".rstrip()


def idle(job: Job, ranks: list[int]) -> str:
    return (
        f"{who(job, ranks)} hangs: it made no progress and used no processor time for "
        f"{job.idle_timeout:g} s. Raise launcher.idle_timeout if it was only waiting, and {_KEPT}"
    )


def overdue(job: Job, ranks: list[int]) -> str:
    return (
        f"{who(job, ranks)} was still running after {job.stage_timeout:g} s. "
        f"Raise launcher.stage_timeout, or just {_KEPT}"
    )


def working(job: Job, statuses: Mapping[int, Status]) -> list[int]:
    """The rank that each process is at, or has yet to begin."""
    finished = {rank for rank, status in statuses.items() if status.finished}
    left = ([r for r in job.share(worker) if r not in finished] for worker in range(job.workers))
    return [ranks[0] for ranks in left if ranks]


def who(job: Job, ranks: list[int]) -> str:
    if not (job.ranks and ranks):
        return "The process"
    return f"Rank {' or '.join(_label(job, rank) for rank in ranks)}"


def _label(job: Job, rank: int) -> str:
    host = job.hosts[job.worker_of(rank)]
    return str(rank) if host == HERE else f"{rank} on {host}"


def _victim(job: Job, evidence: Evidence, output: str) -> tuple[str, str]:
    """Who was killed, and how much memory was in use."""
    statuses, launched = evidence.statuses, job.hosts != (HERE,)
    numbers = {status.pid: job.worker_of(rank) for rank, status in statuses.items()}
    worker = exit_cause.victim(output, numbers) if launched else 0
    if worker is None:
        name = "The launcher" if evidence.code < 0 else who(job, working(job, statuses))
        return name, _totals(evidence)
    ranks = job.share(worker)
    rank = next((rank for rank in working(job, statuses) if rank in ranks), ranks[-1])
    if rank not in statuses:
        return who(job, [rank]), _totals(evidence)
    status = statuses[rank]
    if job.hosts[worker] != HERE:
        return who(job, [rank]), f"It had reached {format_size(status.peak_rss_bytes)}."
    peak = max(status.peak_rss_bytes, evidence.peaks.get(status.pid, 0))
    whole = format_size(max(peak, evidence.stage_peak))
    return who(job, [rank]), f"It had reached {format_size(peak)}, and the stage {whole}."


def _totals(evidence: Evidence) -> str:
    largest = format_size(max(evidence.peaks.values(), default=0))
    return f"The stage had reached {format_size(evidence.stage_peak)}, {largest} in one process."


def _killed(name: str, memory: str) -> str:
    return f"{Killed(name)} {memory} Set memory.host below what the machine has free and {_KEPT}"
