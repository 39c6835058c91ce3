"""`shardwright doctor`: what works on this machine, and the remedy for what does not."""

import argparse
import json
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from hydra.utils import instantiate

from shardwright.cli import recipes
from shardwright.cli.job import store_of
from shardwright.cli.probes import PROBES, Finding, caught
from shardwright.pipelines import host_probe
from shardwright.pipelines.launchers import Launcher
from shardwright.planning.plan import host_budget
from shardwright.system import cleanup, files, locks, mpi, processes, resources
from shardwright.system.resources import format_size

_PROBE_SECONDS = 120
_LITTLE_MEMORY = 1e9  # validate needs about this for the smallest models
_LITTLE_DISK = 1e9
_LITTLE_SHARED_MEMORY = 32e6
_INDENT = " " * 22


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("shardwright doctor", description="Check this machine.")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="or a recipe: for its store and its hosts"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    findings = {}
    for name, finding in _examine(recipes.compose(options.settings)):
        findings[name] = finding
        if not options.json:
            _print(name, finding)
    if options.json:
        print(json.dumps({name: asdict(finding) for name, finding in findings.items()}))
    return int(any(finding.status == "failed" for finding in findings.values()))


def _examine(recipe: Mapping[str, Any]) -> Iterator[tuple[str, Finding]]:
    launcher, store = instantiate(recipe["launcher"]), store_of(recipe)
    yield "MPI library", (library := _probe("MPI library", launcher))
    yield "MPI launcher", (found := caught(lambda: Finding("ok", mpi.find_mpiexec()), None))
    if library.status == found.status == "ok":
        yield "MPI job", caught(partial(_two_ranks, launcher), mpi.REINSTALL)
    else:
        yield "MPI job", Finding("note", "not tried", "An engine of one rank needs no MPI.")
    for name in ("torch", "driver", "Triton", "TensorRT"):
        yield name, _probe(name, launcher)
    yield "memory", _memory(recipe)
    yield "shared memory", caught(_shared_memory, "Mount a tmpfs at /dev/shm.")
    yield "disk", caught(partial(_disk, store), "Choose another `store`.")
    if launcher.has_hosts:
        yield "hosts", caught(partial(_hosts, launcher, store, host_budget(recipe)), None)


def _print(name: str, finding: Finding) -> None:
    first, *rest = [*finding.detail.splitlines(), *filter(None, [finding.remedy])]
    print(f"{finding.status:<7}{name:<15}{first}", flush=True)
    if rest:
        print(textwrap.indent("\n".join(rest), _INDENT), flush=True)


def _probe(name: str, launcher: Launcher) -> Finding:
    seconds = min(launcher.idle_timeout or _PROBE_SECONDS, _PROBE_SECONDS)
    with cleanup.private_folder() as folder:
        answer = folder / "finding.json"
        command = processes.python_command("shardwright.cli.probes", name, str(answer), threads=1)
        code = processes.run(command, folder / "log", seconds)
        if answer.exists():
            return files.read_json(answer, Finding)
        output = processes.last_lines(folder / "log", 3)
    outcome = f"hung for {seconds:g} s" if code is None else processes.ending(code)
    return Finding("failed", f"The process that loaded it {outcome}.\n{output}", PROBES[name][1])


def _two_ranks(launcher: Launcher) -> Finding:
    host_probe.rehearse(launcher)
    return Finding("ok", "two ranks started and met")


def _memory(recipe: Mapping[str, Any]) -> Finding:
    available, total = resources.available_memory(), psutil.virtual_memory().total
    limit = min([total, *(limit for limit, _ in resources.cgroup_memory())])
    bound = f"a cgroup limit of {format_size(limit)}" if limit < total else format_size(total)
    detail = f"{format_size(available)} available of {bound}; {resources.cores()} cores"
    if recipe["memory"]["host"] and host_budget(recipe) > available:
        return Finding("note", detail, "memory.host is above that. Lower it, or leave it unset.")
    if available < _LITTLE_MEMORY:
        return Finding("note", detail, "validate may need more. Free some, or use until=build.")
    return Finding("ok", detail)


def _shared_memory() -> Finding:
    free = psutil.disk_usage("/dev/shm").free
    detail = f"{format_size(free)} free in /dev/shm"
    if free < _LITTLE_SHARED_MEMORY:
        return Finding("note", detail, "Several ranks may need more. In Docker, set --shm-size.")
    return Finding("ok", detail)


def _disk(store: Path) -> Finding:
    free = resources.free_disk(store)
    detail = f"{format_size(free)} free for {store}"
    with tempfile.TemporaryDirectory(dir=resources.existing_parent(store)) as folder:
        lock = Path(folder, "lock")
        with locks.attempt(lock), locks.attempt(lock) as twice:
            Path(folder, "file").write_text("written")
    if twice:
        return Finding("failed", f"{detail}, where locks exclude nobody", "Choose another `store`.")
    if free < _LITTLE_DISK:
        return Finding("note", detail, "Run `shardwright store prune`, or choose another `store`.")
    return Finding("ok", detail)


def _hosts(launcher: Launcher, store: Path, budget: int) -> Finding:
    hosts = host_probe.take(launcher, store, budget)
    lines = [f"{host.name}: {format_size(host.memory)}, {host.cores} cores" for host in hosts]
    return Finding("ok", "\n".join(lines))
