"""Starting child processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

IDLE_SECONDS = 1800
"""How long a process may give no sign of work before it counts as hung, by default."""
IDLE_VARIABLE = "SHARDWRIGHT_IDLE_TIMEOUT"
"""Sets that time for an engine's ranks. 0 means no limit."""

_DYING_SECONDS = 10
_PR_SET_PDEATHSIG = 1
# By default glibc gives each freed block back to the kernel, and faults it in again for the next.
_REUSE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    grace: float = 0
    """The seconds that it needs to end its processes on other hosts, which we cannot kill."""


def python_command(module: str, *arguments: str, threads: int) -> Command:
    # -P keeps the working folder off sys.path, where a `kernels` folder would break transformers.
    return Command(
        [sys.executable, "-P", "-m", module, *arguments],
        {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **_REUSE_BLOCKS},
    )


def _die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def become_worker() -> None:
    """A launcher ends the other ranks with SIGINT when one fails, which is no error of theirs."""
    _die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def running(command: Command, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command with its output in `log`, and afterwards end whatever is left of it.

    It reads no input and Ctrl-C does not reach it.
    """
    lasting = threading.current_thread() is threading.main_thread()
    with log.open("ab") as output:
        process = subprocess.Popen(
            command.arguments,
            env={**os.environ, **command.environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_die_with_parent if lasting else None,
        )
    try:
        yield process
    finally:
        _stop(process, command.grace)


def run(command: Command, log: Path, seconds: float | None) -> int | None:
    """A command's exit status, or None if it was ended for taking longer than `seconds`."""
    with running(command, log) as process, contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    return None


def tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def ending(code: int) -> str:
    """An exit status in words."""
    return f"died ({signal.strsignal(-code)})" if code < 0 else f"ended with status {code}"


def last_lines(log: Path, count: int = 5) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join([f"  {line}" for line in lines if line.strip("-= \t")][-count:])


def _stop(process: subprocess.Popen[bytes], grace: float) -> None:
    members = {*_session(process.pid), *(tree(process.pid) if process.poll() is None else ())}
    if grace:
        process.terminate()
        _await_end(members, grace)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            member.kill()
    _await_end(members, _DYING_SECONDS)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_DYING_SECONDS)


def _session(leader: int) -> Iterator[psutil.Process]:
    """Unlike a tree, this still has the children of a process that has died."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader:
                yield psutil.Process(pid)


def _await_end(members: set[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
