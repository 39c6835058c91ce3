"""Running a job's processes while watching their memory and showing their progress."""

import contextlib
import signal
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from tqdm import tqdm

from shardwright.pipelines.job import Job, Status
from shardwright.pipelines.system import files, processes
from shardwright.pipelines.system.processes import Command
from shardwright.pipelines.system.resources import format_size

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
    outcome, ended = Outcome(), threading.Event()
    process = processes.start(command, log)
    watcher = threading.Thread(target=_watch, args=(job, process.pid, outcome, ended))
    watcher.start()
    try:
        process.wait()
    finally:
        processes.kill_tree(process)
        ended.set()
        watcher.join()
    outcome.timeline = _thinned(outcome.timeline)
    statuses = _statuses(job)
    _note(outcome, [max((status.peak_rss_bytes for status in statuses.values()), default=0)])
    if process.returncode or not all(map(job.draft.finished_rank, job.pending)):
        outcome.error = _explain(job, statuses, process.returncode, outcome, log)
    return outcome


def _watch(job: Job, pid: int, outcome: Outcome, ended: threading.Event) -> None:
    started = time.perf_counter()
    pause = 0.5 if sys.stderr.isatty() else 20  # a log file gets few redraws
    with tqdm(
        desc=job.stage.name,
        total=len(job.pending),
        bar_format=_BAR,
        leave=False,
        delay=pause,
        mininterval=pause,
        miniters=0,
        smoothing=0,
    ) as bar:
        while not ended.wait(_SAMPLE_SECONDS):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [member.memory_info().rss for member in processes.tree(pid)]
                _note(outcome, sizes)
                outcome.timeline.append((round(time.perf_counter() - started, 2), sum(sizes)))
            bar.update(sum(min(status.progress, 1) for status in _statuses(job).values()) - bar.n)


def _note(outcome: Outcome, sizes: list[int]) -> None:
    outcome.peak_rss_bytes = max(outcome.peak_rss_bytes, sum(sizes))
    outcome.peak_process_rss_bytes = max([outcome.peak_process_rss_bytes, *sizes])


def _thinned(samples: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """The highest sample of each stretch, so that no peak is lost."""
    stride = len(samples) // _TIMELINE_POINTS + 1
    stretches = (samples[start : start + stride] for start in range(0, len(samples), stride))
    return [max(stretch, key=lambda sample: sample[1]) for stretch in stretches]


def _statuses(job: Job) -> dict[int, Status]:
    paths = {rank: job.status_file(rank) for rank in job.pending}
    return {rank: files.read_json(path, Status) for rank, path in paths.items() if path.exists()}


def _explain(job: Job, statuses: dict[int, Status], code: int, outcome: Outcome, log: Path) -> str:
    for rank, status in statuses.items():
        if status.error:
            return f"rank {rank}: {status.error}" if job.ranks else status.error
    running = [str(rank) for rank in statuses if not job.draft.finished_rank(rank)]
    who = f"Rank {' or '.join(running)}" if job.ranks and running else "The process"
    output = processes.last_lines(log)
    # Launchers differ in how they pass a rank's death on: as a status, or only in words.
    if code in (-signal.SIGKILL, signal.SIGKILL, 128 + signal.SIGKILL) or "with Killed" in output:
        return (
            f"{who} was killed, as the kernel does when memory runs out. The stage had reached "
            f"{format_size(outcome.peak_rss_bytes)}. Set memory.host below what the machine has "
            "free and repeat the command: finished work is kept."
        )
    return f"{who} ended with status {code}:\n{output}"
