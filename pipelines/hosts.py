"""The hosts that a stage runs on: how its ranks divide among them, and whose turn it is."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from shardwright.pipelines.graph import Survey
from shardwright.pipelines.launchers import LOCAL_HOST
from shardwright.system import files, locks, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.resources import format_size

LOCKS = ".hosts"
"""The store's folder for the locks of hosts."""


@dataclass(frozen=True)
class Host:
    name: str
    """The launcher's name for it."""
    node: str
    """Its own hostname."""
    memory: int
    """The bytes that the stage may use there."""
    cores: int
    slots: int | None = None


def this_host(memory: int) -> Host:
    return Host(LOCAL_HOST, platform.node(), memory, resources.cores())


def place(hosts: Sequence[Host], ranks: int, survey: Survey) -> dict[Host, int]:
    """How many processes each host gets: at most `ranks`, round-robin, within its limits."""
    room = {host: _room(host, ranks, survey) for host in hosts}
    dealt = [host for turn in range(ranks) for host in hosts if turn < room[host]][:ranks]
    if not dealt:
        raise ShardwrightError(
            f"A rank needs {format_size(survey.rank_bytes)}, and no host has more than "
            f"{format_size(max(host.memory for host in hosts))} for it. Raise memory.host, or "
            "use other hosts."
        )
    return {host: dealt.count(host) for host in dict.fromkeys(dealt)}


@contextmanager
def turn(store: Path, hosts: Iterable[Host], stage: str, alone: bool) -> Iterator[None]:
    """Wait until a stage may run: with any others on its hosts, or else `alone` there."""
    reason = "the other stages" if alone else "a timed stage"
    with ExitStack() as turns:
        for node in sorted({host.node for host in hosts}):  # one order, so no two runs deadlock
            lock = lock_of(store, node)
            waiting = f"{stage}: waiting for {reason} on {node}"
            # A turnstile: whoever waits holds it, so that new stages cannot starve a timed one.
            with locks.held(lock.with_suffix(".gate"), waiting):
                turns.enter_context(locks.held(lock, waiting, shared=not alone))
        yield


def lock_of(store: Path, node: str) -> Path:
    return store / LOCKS / f"{files.value_digest(node)}.lock"


def _room(host: Host, ranks: int, survey: Survey) -> int:
    limits = [ranks, host.slots, survey.most_at_once]
    if survey.rank_bytes:
        limits += [host.cores, host.memory // survey.rank_bytes]
    least = 1 if host.name == LOCAL_HOST else 0  # the plan has checked it, and there is no other
    return max(least, min(limit for limit in limits if limit is not None))
