"""Starting and ending the engine's process."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from shardwright.system import processes, resources
from shardwright.system.errors import Killed

_LEAVING_SECONDS = 5


@dataclass(frozen=True)
class EngineProcess:
    connection: socket.socket
    child: subprocess.Popen[bytes]

    def cause_of_death(self) -> str:
        """For a process that has hung up without a word."""
        code = self.child.wait()
        if code == -signal.SIGKILL:
            return str(Killed("The engine's process"))
        return f"The engine's process {processes.ending(code)}."


@contextlib.contextmanager
def engine_process(folder: Path, device: str | None) -> Iterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    arguments = [str(theirs.fileno()), str(folder), *([device] if device else [])]
    command = processes.python_command(
        "shardwright.serving.engine_core", *arguments, threads=resources.cores()
    )
    with theirs:
        child = subprocess.Popen(
            command.arguments,
            env={**command.environment, **os.environ},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the server, which lets answers finish
        )
    try:
        yield EngineProcess(ours, child)
    finally:
        ours.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_LEAVING_SECONDS)
        child.kill()  # its ranks leave once their connections close
        child.wait()
