"""Starting an engine's ranks under MPI, and talking to them over a private Unix socket."""

import contextlib
import logging
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shardwright.checkpoints.floats import Array
from shardwright.models.layout import Parallel
from shardwright.pipelines.system import files, mpi, processes, resources
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.runtime.step import Options, Readiness, Step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    engine: Path
    options: Options
    address: str
    meeting: Path


class MpiExecutor:
    def __init__(self, engine: Path, parallel: Parallel, options: Options) -> None:
        self._parallel = parallel
        self._cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)
        try:
            self._connections = self._start(engine, options)
            greetings = {c: self._receive(c) for c in _as_they_speak(self._connections)}
        except BaseException:
            self.close()
            raise
        self._connections.sort(key=lambda connection: greetings[connection][0])
        ranks: list[Readiness] = [readiness for _, readiness in greetings.values()]
        self.readiness = replace(
            min(ranks, key=lambda rank: rank.pages),
            memory_bytes=max(rank.memory_bytes for rank in ranks),
        )

    def submit(self, replica: int, step: Step) -> None:
        size = self._parallel.ranks
        with contextlib.suppress(OSError):  # collect() learns why the rank has gone
            for connection in self._connections[replica * size : (replica + 1) * size]:
                connection.send(step)

    def collect(self) -> tuple[int, Array]:
        connection = next(_as_they_speak(self._connections))
        answer: Array = self._receive(connection)
        return self._connections.index(connection) // self._parallel.ranks, answer

    def _start(self, engine: Path, options: Options) -> list[Connection]:
        # Only our user can enter this folder, so only our ranks can reach the socket in it.
        folder = Path(
            self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="shardwright-"))
        )
        launch = Launch(engine.resolve(), options, str(folder / "socket"), folder / "meeting")
        files.write_json(folder / "launch.json", launch)
        world, self._log = self._parallel.world, folder / "ranks.log"
        threads = max(1, resources.cores() // world)
        command = processes.python_command(
            "shardwright.runtime.rank", str(folder / "launch.json"), threads=threads
        )
        with socket.create_server(launch.address, family=socket.AF_UNIX, backlog=world) as server:
            server.settimeout(0.1)
            self._process = processes.start(
                mpi.launch(command, world), self._log, tied_to_thread=False
            )
            self._cleanup.callback(_stop, self._process, self._log)
            connections: list[Connection] = []
            while len(connections) < world:
                try:
                    connections.append(
                        self._cleanup.enter_context(Connection(server.accept()[0].detach()))
                    )
                except TimeoutError:
                    if self._process.poll() is not None:
                        raise self._failure(connections) from None
        return connections

    def _receive(self, connection: Connection) -> Any:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            message = self._failure(self._connections)
        if isinstance(message, ShardwrightError):
            self.close()
            raise message
        return message

    def _failure(self, connections: list[Connection]) -> ShardwrightError:
        """The error of the rank that failed first: the others only go because it did."""
        for connection in connections:
            with contextlib.suppress(EOFError, OSError):
                while connection.poll():
                    if isinstance(message := connection.recv(), ShardwrightError):
                        return message
        return ShardwrightError(
            "A rank of the engine died, perhaps killed for lack of memory. Its last output:\n"
            + processes.last_lines(self._log)
        )


def _as_they_speak(connections: list[Connection]) -> Iterator[Connection]:
    """Each connection once, as soon as it has something to read."""
    silent = list(connections)
    while silent:
        speaker = wait(silent)[0]
        assert isinstance(speaker, Connection)
        silent.remove(speaker)
        yield speaker


def _stop(process: subprocess.Popen[bytes], output: Path) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(2)  # ranks leave by themselves once their connections close
    processes.kill_tree(process)
    if text := output.read_text(errors="replace").strip():
        log.info("The ranks' output:\n%s", text)
