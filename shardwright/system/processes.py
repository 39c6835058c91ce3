"""Starting, watching and stopping child processes, which never outlive their parent."""

import contextlib
import ctypes
import io
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Self

import psutil

from shardwright.system.exit_cause import ExitCause
from shardwright.system.redaction import Secrets

IDLE_SECONDS = 1800
"""How long a process may give no sign of work before it counts as hung, by default."""
IDLE_VARIABLE = "SHARDWRIGHT_IDLE_TIMEOUT"
"""Sets that time for an engine's ranks. 0 means no limit."""

_KILL_SECONDS = 10
_DRAIN_SECONDS = 2
_POLL_SECONDS = 0.01
_LINES_KEPT = 1000
_PR_SET_PDEATHSIG = 1
# By default glibc gives each freed block back to the kernel, and faults it in again for the next.
_MALLOC_TUNING = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    grace_seconds: float = 0
    """From SIGTERM to SIGKILL: a launcher needs time to end its ranks on other hosts."""
    is_local_launcher: bool = False
    """It only starts ranks, and all of them are its descendants."""


def python_command(module: str, *arguments: str, threads: int) -> Command:
    """The command that calls `main(*arguments)` of a module."""
    # -P keeps the working folder off sys.path, where a `kernels` folder would break transformers.
    return Command(
        [sys.executable, "-P", "-m", "shardwright.system.child", module, *arguments],
        {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1", **_MALLOC_TUNING},
    )


class SupervisedProcess:
    """A running command. Leaving its `with` block kills what is left of it and its descendants.

    It has a session of its own, so Ctrl-C reaches only us. Its output is copied to `log` with
    `secrets` redacted. `peer` is given away: the child gets it from `parent_socket`.
    """

    def __init__(
        self,
        command: Command,
        *,
        log: BinaryIO | None = None,
        secrets: Secrets | None = None,
        peer: socket.socket | None = None,
    ) -> None:
        # The kernel ties a child to the thread that started it, and only the main thread lasts.
        on_main_thread = threading.current_thread() is threading.main_thread()
        with peer or contextlib.nullcontext():
            self._process = subprocess.Popen(
                command.arguments,
                env={**os.environ, **command.environment},
                stdin=peer.fileno() if peer else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=die_with_parent if on_main_thread else None,
            )
        secrets = secrets or Secrets.from_environment()
        self.pid = self._process.pid
        self._command = command
        self._status: int | None = None
        self._stopped = False
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._exited = threading.Event()
        self._drained = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()
        threading.Thread(target=self._copy_output, args=(log, secrets), daemon=True).start()

    def wait(self, timeout: float, *, ranks_finished: bool = False) -> bool:
        """Whether it ends within `timeout` seconds.

        MPICH's gforker often idles for 2 s after its last rank has exited. With `ranks_finished`,
        the caller knows that all did their work, so a launcher with no rank left has succeeded.
        """
        if not (ranks_finished and self._command.is_local_launcher):
            return self._exited.wait(timeout)
        deadline = time.monotonic() + timeout
        while not self._exited.wait(_POLL_SECONDS):
            if len(tree(self.pid)) <= 1:
                self._status = 0
                break
            if time.monotonic() > deadline:
                return False
        return True

    def stop(self) -> ExitCause:
        """Kill whatever still runs, and say how the command had ended by itself."""
        if not self._stopped:
            self._stopped = True
            if self._exited.is_set():
                self._status = self._process.returncode
            self._kill_all()
            self._drained.wait(_DRAIN_SECONDS)  # a daemon that it started may hold the pipe open
        return ExitCause(self._status, "".join(self._last_lines))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _reap(self) -> None:
        self._process.wait()  # in a thread, as Popen.wait with a timeout polls and wakes late
        self._exited.set()

    def _copy_output(self, log: BinaryIO | None, secrets: Secrets) -> None:
        assert self._process.stdout
        with io.TextIOWrapper(self._process.stdout, "utf-8", "replace", newline="") as lines:
            for line in map(secrets.redact, lines):
                self._last_lines.append(line)
                if log:
                    with contextlib.suppress(OSError, ValueError):  # a full disk, or a closed log
                        log.write(line.encode())
                        log.flush()
        self._drained.set()

    def _kill_all(self) -> None:
        members = set(_session(self.pid))
        if not self._exited.is_set():
            members.update(tree(self.pid))  # a launcher may give its ranks sessions of their own
        if self._command.grace_seconds:
            self._process.terminate()
            _wait_for_all(members, self._command.grace_seconds)
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                member.kill()
        _wait_for_all(members, _KILL_SECONDS)
        self._exited.wait(_KILL_SECONDS)


def parent_socket() -> socket.socket:
    """In a child: the `peer` that it was started with. Its own children do not inherit it."""
    connection = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    return connection


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def tree(pid: int) -> list[psutil.Process]:
    """A process and its descendants."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _session(leader: int) -> Iterator[psutil.Process]:
    """Unlike a tree, this still has the children of a process that has died."""
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == leader:
                yield psutil.Process(pid)


def _wait_for_all(members: set[psutil.Process], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while any(map(is_alive, members)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
