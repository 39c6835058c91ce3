"""A trial job that tests a launcher, and in which each process reports its host's resources."""

import os
import platform
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from shardwright.pipelines.hosts import Host
from shardwright.pipelines.launchers import LOCAL_HOST, Launcher
from shardwright.system import cleanup, files, mpi, resources
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.processes import SupervisedProcess, python_command

_TIMEOUT_SECONDS = 120  # MPICH's launcher waits for ever for a host that it cannot reach
_POLL_SECONDS = 0.02
_STORE_FOLDER = ".probes"
_ERROR_FILE = "error.json"


@dataclass(frozen=True)
class _Report:
    node: str
    memory: int
    cores: int


def check_local_mpi(launcher: Launcher) -> None:
    """Run two MPI ranks on this host, or say why that cannot be done."""
    with cleanup.private_folder() as folder:
        if None in _run(launcher, {LOCAL_HOST: 2}, folder, mpi.NO_START):
            raise ShardwrightError(f"A trial job ended without starting its ranks. {mpi.NO_START}")


def probe_hosts(launcher: Launcher, store: Path, budget: int) -> list[Host]:
    """The launcher's hosts as they are now, each with `budget` bytes at most."""
    slots = launcher.hosts()
    remedy = (
        f"Check that the launcher reaches {', '.join(slots)} with no password, and that each "
        f"has {sys.executable} and this working folder."
    )
    with cleanup.private_folder(store / _STORE_FOLDER) as folder:
        reports = _run(launcher, dict.fromkeys(slots, 1), folder, remedy)
    hosts = []
    for name, report in zip(slots, reports, strict=True):
        if report is None:
            raise ShardwrightError(
                f"{name} does not see {store}. Put `store` in a folder that all hosts share "
                "under one path."
            )
        hosts.append(Host(name, report.node, min(budget, report.memory), report.cores, slots[name]))
    return hosts


def _run(
    launcher: Launcher, copies: Mapping[str, int], folder: Path, remedy: str
) -> list[_Report | None]:
    """Each process writes its report to `folder`. None for one that does not see that folder."""
    paths = [folder / f"{index}.json" for index in range(sum(copies.values()))]
    arguments = [str(folder), str(len(paths)), launcher.rank_variable(copies) or ""]
    timeout = min(launcher.idle_timeout or _TIMEOUT_SECONDS, _TIMEOUT_SECONDS)
    deadline = time.monotonic() + timeout
    with (
        launcher.wrap(python_command(__name__, *arguments, threads=1), copies) as command,
        SupervisedProcess(command) as process,
    ):
        while not process.wait(_POLL_SECONDS, ranks_finished=all(map(Path.exists, paths))):
            if (folder / _ERROR_FILE).exists() or time.monotonic() > deadline:
                break
        cause = process.stop()
    files.flush(folder)  # opening it ends a network file system's stale view of it
    if (folder / _ERROR_FILE).exists():
        raise ShardwrightError(files.read_json(folder / _ERROR_FILE, str))
    if cause.status != 0:
        raise cause.error("A trial job", remedy=remedy, waited=timeout)
    return [files.read_json(path, _Report) if path.exists() else None for path in paths]


def main(folder: str, size: str, rank_variable: str) -> None:
    """What each process of the trial job runs."""
    visible = Path(folder).is_dir()
    try:
        with mpi.joined(int(size), rank_variable) as index:
            if visible:
                files.write_json(Path(folder, f"{index}.json"), _report())
    except Exception as error:
        try:
            print(describe(error), file=sys.stderr)
            files.write_json(Path(folder, _ERROR_FILE), describe(error))
        finally:
            os._exit(1)


def _report() -> _Report:
    memory = resources.available_memory()
    cores = resources.cores()
    # Slurm grants a part of a node, and not every cluster enforces that with cgroups.
    if "SLURMD_NODENAME" in os.environ:
        granted_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", cores))
        cores = min(cores, granted_cores)
        per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
        per_core = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        if megabytes := per_node or granted_cores * per_core:
            memory = min(memory, megabytes << 20)
    return _Report(platform.node(), memory, cores)
