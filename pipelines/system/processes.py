"""Starting child processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
# By default glibc gives each freed block back to the kernel, and faults it in again for the next.
_REUSE_BLOCKS = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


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


def start(command: Command, log: Path, *, tied_to_thread: bool = True) -> subprocess.Popen[bytes]:
    """Start a command with its output in `log`. It reads no input and Ctrl-C does not reach it."""
    with log.open("ab") as output:
        return subprocess.Popen(
            command.arguments,
            env={**os.environ, **command.environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_die_with_parent if tied_to_thread else None,
        )


def tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for member in tree(process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def last_lines(log: Path, count: int = 5) -> str:
    lines = log.read_text(errors="replace").splitlines()
    return "\n".join([f"  {line}" for line in lines if line.strip()][-count:])
