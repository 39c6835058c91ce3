"""Launchers: where the processes of a rank stage may run, and how they are started."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardwright.system import cleanup, files, mpi
from shardwright.system.errors import ShardwrightError
from shardwright.system.processes import IDLE_SECONDS, Command

LOCAL_HOST = ""
"""In place of a host's name: this host, reached without ssh or srun."""

_MAX_HOSTFILE_BYTES = 1 << 20
_HOSTFILE_LINE = re.compile(
    r"(\w[\w.@-]*)(?:(?::|\s+slots=)([1-9]\d{0,5}))?(?:\s+max[-_]slots=\d+)?", re.ASCII
)
# These describe the allocation's own tasks, and srun would apply them to ours.
_ALLOCATION_SHAPE = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_NNODES",
    "SLURM_JOB_NUM_NODES",
)
_SLURM_GRACE_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Launcher:
    workers: int | None = None
    idle_timeout: float | None = IDLE_SECONDS
    stage_timeout: float | None = None

    def most_at_once(self) -> int | None:
        """The launcher's own limit on ranks that run together, on all hosts."""
        return self.workers

    @property
    def has_hosts(self) -> bool:
        """Whether rank stages go to `hosts`. If not, they stay here."""
        return False

    def hosts(self) -> dict[str, int | None]:
        """Each host's slots: the most ranks that it may run at once, if that is stated."""
        raise NotImplementedError

    def rank_variable(self, copies: Mapping[str, int]) -> str | None:
        """The environment variable that holds each process's index. None if MPI gives it."""
        return None

    def spread(self, command: Command, copies: Mapping[str, int]) -> Command:
        """The command that starts so many copies of `command` on each of those hosts."""
        raise NotImplementedError

    @contextmanager
    def wrap(self, command: Command, copies: Mapping[str, int]) -> Iterator[Command]:
        """Like `spread`, but also for LOCAL_HOST. The command is valid inside the block."""
        if LOCAL_HOST not in copies:
            yield self.spread(command, copies)
        elif copies[LOCAL_HOST] == 1:
            yield command
        else:
            with cleanup.private_folder() as folder:
                yield mpi.launch(command, copies[LOCAL_HOST], folder)


class Serial(Launcher):
    """One rank after another, with no MPI."""

    def most_at_once(self) -> int | None:
        return 1


@dataclass(frozen=True, kw_only=True)
class Mpi(Launcher):
    hostfile: str | None = None
    options: Sequence[str] = ()

    @property
    def has_hosts(self) -> bool:
        return self.hostfile is not None

    def hosts(self) -> dict[str, int | None]:
        return read_hostfile(Path(str(self.hostfile)).expanduser())

    def spread(self, command: Command, copies: Mapping[str, int]) -> Command:
        return mpi.spread(command, copies, [str(option) for option in self.options])


@dataclass(frozen=True, kw_only=True)
class Slurm(Launcher):
    """The nodes of the allocation that the command runs in. Ranks start by srun, with no MPI."""

    options: Sequence[str] = ()

    @property
    def has_hosts(self) -> bool:
        return True

    def rank_variable(self, copies: Mapping[str, int]) -> str | None:
        return None if LOCAL_HOST in copies else "SLURM_PROCID"

    def hosts(self) -> dict[str, int | None]:
        nodes = os.environ.get("SLURM_JOB_NODELIST")
        if not (nodes and shutil.which("srun") and shutil.which("scontrol")):
            raise ShardwrightError(
                "launcher=slurm needs an allocation, with srun and scontrol on PATH. Run the "
                "command under sbatch or salloc, or use launcher=mpi."
            )
        listing = subprocess.run(
            ["scontrol", "show", "hostnames", nodes],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if listing.returncode or not listing.stdout.split():
            raise ShardwrightError(f"scontrol cannot list {nodes}: {listing.stderr.strip()}")
        return dict.fromkeys(listing.stdout.split())

    def spread(self, command: Command, copies: Mapping[str, int]) -> Command:
        tasks = [host for host, count in copies.items() for _ in range(count)]
        srun = ["env", *(f"--unset={name}" for name in _ALLOCATION_SHAPE), "srun"]
        srun += [f"--ntasks={len(tasks)}", f"--nodelist={','.join(tasks)}"]
        srun += ["--distribution=arbitrary", "--overlap", "--overcommit", "--whole"]
        srun += ["--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit", "--wait=0"]
        arguments = [*srun, *map(str, self.options), *command.arguments]
        return Command(arguments, command.environment, _SLURM_GRACE_SECONDS)


def read_hostfile(path: Path) -> dict[str, int | None]:
    """A host on several lines, as PBS lists them, has the slots of all: one for a bare line."""
    hosts: dict[str, int | None] = {}
    for number, line in enumerate(files.read_text(path, _MAX_HOSTFILE_BYTES).split("\n"), start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (match := _HOSTFILE_LINE.fullmatch(entry)):
            raise ShardwrightError(
                f"{path}, line {number}: write HOST, HOST:N or HOST slots=N, not {entry[:80]!r}."
            )
        name = match[1]
        slots = int(match[2]) if match[2] else None
        hosts[name] = (hosts[name] or 1) + (slots or 1) if name in hosts else slots
    if not hosts:
        raise ShardwrightError(f"{path} names no host. Write one on each line.")
    return hosts
