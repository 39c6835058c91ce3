"""A small job that proves a launcher, and in which each process says what its host has."""

import os
import platform
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shardwright.pipelines.hosts import Host, lock_of
from shardwright.pipelines.launchers import HERE, Launcher
from shardwright.system import cleanup, files, locks, mpi, processes, resources
from shardwright.system.errors import ShardwrightError, describe

_MARK = "census: "
_MOST_SECONDS = 120  # MPICH's launcher waits for ever for a host that it cannot reach


@dataclass(frozen=True)
class _Answer:
    number: int = 0
    node: str = ""
    memory: int = 0
    cores: int = 0
    error: str | None = None


def rehearse(launcher: Launcher) -> None:
    """Run two MPI ranks on this host, or say why that cannot be done."""
    _ask(launcher, {HERE: 2}, Path(sys.executable))


def take(launcher: Launcher, store: Path, budget: int) -> list[Host]:
    """The launcher's hosts as they are now, each with `budget` at most."""
    slots, token = launcher.hosts(), lock_of(store, platform.node()).with_suffix(".census")
    with locks.held(token, "waiting for another run", shared=True):
        answers = _ask(launcher, dict.fromkeys(slots, 1), token)
    return [
        Host(name, answer.node, min(budget, answer.memory), answer.cores, slots[name])
        for name, answer in zip(slots, answers, strict=True)
    ]


def _ask(launcher: Launcher, copies: Mapping[str, int], token: Path) -> list[_Answer]:
    """`token` is a file that every process must see."""
    size, variable = sum(copies.values()), launcher.numbering(copies)
    seconds = min(launcher.idle_timeout or _MOST_SECONDS, _MOST_SECONDS)
    command = processes.python_command(__name__, str(size), variable or "", str(token), threads=1)
    with cleanup.private_folder() as folder, launcher.wrap(command, copies) as job:
        code, answers = _listen(job, folder / "log", seconds, copies.get(HERE))
        output = processes.last_lines(folder / "log")
    if error := next((answer.error for answer in answers if answer.error), None):
        raise ShardwrightError(error)
    if code != 0 or len(answers) != size:
        outcome = f"gave no answer in {seconds:g} s" if code is None else processes.ending(code)
        raise ShardwrightError(f"A trial job {outcome}. {_remedy(copies)}\n{output}".rstrip())
    return sorted(answers, key=lambda answer: answer.number)


def _listen(
    job: processes.Command, log: Path, seconds: float, ranks_here: int | None
) -> tuple[int | None, list[_Answer]]:
    """Until the job ends, a process gives up, or the time is over. Only the first has a status."""
    deadline = time.monotonic() + seconds
    with processes.running(job, log) as process:
        while True:
            code = process.poll()
            lines = re.findall(_MARK + r"(\{.*?\})\r?\n", log.read_text(errors="replace"))
            answers = [files.parse_json(line, _Answer, "A host's answer") for line in lines]
            if code is None and len(answers) == ranks_here and mpi.ranks_have_left(process.pid):
                code = 0
            if code is not None or any(one.error for one in answers) or time.monotonic() > deadline:
                return code, answers
            time.sleep(0.02)


def _remedy(copies: Mapping[str, int]) -> str:
    if HERE in copies:
        return mpi.NO_START
    return (
        f"Check that the launcher reaches {', '.join(copies)} with no password, and that each "
        f"has {sys.executable} and this working folder."
    )


def _answer(number: int, token: Path) -> _Answer:
    if not token.exists():
        raise ShardwrightError(
            f"{platform.node()} does not see {token.parents[1]}. Put `store` in a folder that all "
            "hosts share under one path."
        )
    memory, cores = resources.available_memory(), resources.cores()
    # Slurm grants a part of a node, and not every cluster enforces that with cgroups.
    if "SLURMD_NODENAME" in os.environ:
        granted = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
        megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
        megabytes = megabytes or granted * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        memory, cores = min(memory, megabytes << 20 or memory), min(cores, granted)
    return _Answer(number, platform.node(), memory, cores)


def _say(answer: _Answer) -> None:
    os.write(sys.stdout.fileno(), _MARK.encode() + msgspec.json.encode(answer) + b"\n")


if __name__ == "__main__":
    processes.become_worker()
    try:
        with mpi.membership(int(sys.argv[1]), sys.argv[2]) as own:
            _say(_answer(own, Path(sys.argv[3])))
    except Exception as failure:
        _say(_Answer(error=describe(failure)))
        os._exit(1)
