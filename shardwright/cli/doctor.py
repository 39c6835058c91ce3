"""`shardwright doctor`: what works on this machine, and the remedy for what does not."""

import argparse
import contextlib
import json
import socket
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil

from shardwright.cli import recipes
from shardwright.cli.probes import PROBES, Finding, caught
from shardwright.engines.recipe import Recipe
from shardwright.pipelines import host_probe
from shardwright.pipelines.launchers import Launcher
from shardwright.planning.plan import host_budget
from shardwright.system import locks, mpi, resources
from shardwright.system.framing import Channel
from shardwright.system.processes import SupervisedProcess, python_command
from shardwright.system.resources import format_size

_PROBE_SECONDS = 120
_LOW_MEMORY = 1e9  # validate needs about this for the smallest models
_LOW_DISK = 1e9
_LOW_SHARED_MEMORY = 32e6
_INDENT = " " * 22


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("shardwright doctor", description="Check this machine.")
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="or a recipe: for its store and its hosts"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    findings = {}
    for name, finding in _examine(recipes.load(options.settings)):
        findings[name] = finding
        if not options.json:
            _print(name, finding)
    if options.json:
        print(json.dumps({name: asdict(finding) for name, finding in findings.items()}))
    return int(any(finding.status == "failed" for finding in findings.values()))


def _examine(recipe: Recipe) -> Iterator[tuple[str, Finding]]:
    launcher = recipe.launcher.create()
    store = recipe.store_path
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
    command = python_command("shardwright.cli.probes", name, threads=1)
    ours, theirs = socket.socketpair()
    with (
        Channel[Finding](ours, Finding) as channel,
        SupervisedProcess(command, peer=theirs) as process,
    ):
        process.wait(seconds)
        cause = process.stop()
        with contextlib.suppress(EOFError):
            if channel.poll():
                return channel.receive()
    error = cause.error("The process that loaded it", waited=seconds)
    return Finding("failed", str(error), PROBES[name][1])


def _two_ranks(launcher: Launcher) -> Finding:
    host_probe.check_local_mpi(launcher)
    return Finding("ok", "two ranks started and met")


def _memory(recipe: Recipe) -> Finding:
    available = resources.available_memory()
    total = psutil.virtual_memory().total
    limit = min([total, *(limit for limit, _ in resources.cgroup_memory())])
    bound = f"a cgroup limit of {format_size(limit)}" if limit < total else format_size(total)
    detail = f"{format_size(available)} available of {bound}; {resources.cores()} cores"
    if recipe.memory.host and host_budget(recipe) > available:
        return Finding("note", detail, "memory.host is above that. Lower it, or leave it unset.")
    if available < _LOW_MEMORY:
        return Finding("note", detail, "validate may need more. Free some, or use until=build.")
    return Finding("ok", detail)


def _shared_memory() -> Finding:
    free = psutil.disk_usage("/dev/shm").free
    detail = f"{format_size(free)} free in /dev/shm"
    if free < _LOW_SHARED_MEMORY:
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
        return Finding(
            "failed", f"{detail}, where file locks do not work", "Choose another `store`."
        )
    if free < _LOW_DISK:
        return Finding("note", detail, "Run `shardwright store prune`, or choose another `store`.")
    return Finding("ok", detail)


def _hosts(launcher: Launcher, store: Path, budget: int) -> Finding:
    hosts = host_probe.probe_hosts(launcher, store, budget)
    lines = [f"{host.name}: {format_size(host.memory)}, {host.cores} cores" for host in hosts]
    return Finding("ok", "\n".join(lines))
