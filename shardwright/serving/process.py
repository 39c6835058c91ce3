"""Starting and ending the engine's process."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardwright.serving.messages import Load
from shardwright.system import framing, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.processes import SupervisedProcess, python_command

_SHUTDOWN_SECONDS = 5


@dataclass(frozen=True)
class EngineProcess:
    connection: socket.socket
    process: SupervisedProcess

    def death_error(self) -> ShardwrightError:
        """For a process that has closed its socket without sending a Failure."""
        self.process.wait(_SHUTDOWN_SECONDS)
        return self.process.stop().error("The engine's process")


@contextlib.contextmanager
def engine_process(load: Load) -> Iterator[EngineProcess]:
    ours, theirs = socket.socketpair()
    ours.sendall(framing.encode(load))
    command = python_command("shardwright.serving.engine_core", threads=resources.cores())
    command = replace(command, environment={**command.environment, **os.environ})  # the user's win
    with SupervisedProcess(command, log=sys.stderr.buffer, peer=theirs) as process:
        try:
            yield EngineProcess(ours, process)
        finally:
            ours.close()  # the process then closes its engine and exits
            process.wait(_SHUTDOWN_SECONDS)
