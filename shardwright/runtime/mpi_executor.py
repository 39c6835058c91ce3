"""Starting an engine's ranks under MPI, and talking to them over a private Unix socket."""

import contextlib
import logging
import math
import os
import socket
import struct
import subprocess
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shardwright.models.layout import Parallel
from shardwright.runtime.step import LoadOptions, ModelOutput, SchedulerOutput, WorkerInfo
from shardwright.system import cleanup, exit_cause, files, mpi, processes, resources
from shardwright.system.errors import Killed, ShardwrightError
from shardwright.system.processes import IDLE_SECONDS, IDLE_VARIABLE

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 2
_VERDICT_SECONDS = 10
_LONGEST_TIMEOUT = 1_000_000


@dataclass(frozen=True)
class Launch:
    engine: Path
    options: LoadOptions
    address: str
    rendezvous: Path


class MpiExecutor:
    def __init__(self, engine: Path, parallel: Parallel, options: LoadOptions) -> None:
        self._parallel, self._timeout = parallel, _timeout()
        self._connections: list[Connection] = []
        self._cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)
        try:
            self._start(engine, options)
            greetings = {c: self._receive(c) for c in self._as_they_speak()}
        except BaseException:
            self.close()
            raise
        self._connections.sort(key=lambda connection: greetings[connection][0])
        ranks: list[WorkerInfo] = [worker_info for _, worker_info in greetings.values()]
        self.worker_info = replace(
            min(ranks, key=lambda rank: rank.pages),
            memory_bytes=max(rank.memory_bytes for rank in ranks),
        )

    def submit(self, replica: int, step: SchedulerOutput) -> None:
        size = self._parallel.ranks
        with contextlib.suppress(OSError):  # collect() learns why the rank has gone
            for connection in self._connections[replica * size : (replica + 1) * size]:
                connection.send(step)

    def collect(self) -> tuple[int, ModelOutput]:
        connection = next(self._as_they_speak())
        answer: ModelOutput = self._receive(connection)
        return self._connections.index(connection) // self._parallel.ranks, answer

    def _start(self, engine: Path, options: LoadOptions) -> None:
        # Only our user can enter this folder, so only our ranks can reach the socket in it.
        folder = self._cleanup.enter_context(cleanup.private_folder())
        launch = Launch(engine.resolve(), options, str(folder / "socket"), folder / "rendezvous")
        files.write_json(folder / "launch.json", launch)
        world, self._log = self._parallel.world, folder / "ranks.log"
        command = processes.python_command(
            "shardwright.system.child",
            "shardwright.runtime.rank_process",
            str(folder / "launch.json"),
            threads=max(1, resources.cores() // world),
        )
        with socket.create_server(launch.address, family=socket.AF_UNIX, backlog=world) as server:
            job = processes.running(mpi.launch(command, world, folder), self._log)
            self._process = self._cleanup.enter_context(job)
            self._cleanup.callback(_see_off, self._process, self._log)
            self._accept(server)

    def _accept(self, server: socket.socket) -> None:
        server.settimeout(0.1)
        deadline = time.monotonic() + (self._timeout or math.inf)
        while len(self._connections) < self._parallel.world:
            try:
                connection = _connection(server.accept()[0], self._timeout)
                self._connections.append(self._cleanup.enter_context(connection))
            except TimeoutError:
                if self._process.poll() is not None:
                    raise self._failure() from None
                if time.monotonic() > deadline:
                    raise self._hang() from None

    def _as_they_speak(self) -> Iterator[Connection]:
        """Each connection once, as soon as it has something to read."""
        silent = list(self._connections)
        while silent:
            if not (speakers := wait(silent, self._timeout or None)):
                self.close()
                raise self._hang()
            assert isinstance(speakers[0], Connection)
            silent.remove(speakers[0])
            yield speakers[0]

    def _receive(self, connection: Connection) -> Any:
        try:
            message = connection.recv()
        except BlockingIOError:
            message = self._hang()
        except (EOFError, OSError):
            message = self._failure()
        if isinstance(message, ShardwrightError):
            self.close()
            raise message
        return message

    def _hang(self) -> ShardwrightError:
        return ShardwrightError(
            f"A rank of the engine hangs: no answer came for {self._timeout:g} s. If it was only "
            f"slow, raise {IDLE_VARIABLE}, or in a build launcher.idle_timeout."
        )

    def _failure(self) -> ShardwrightError:
        """The error of the rank that failed first: the others only go because it did."""
        if reported := next(self._reported_errors(), None):
            return reported
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_VERDICT_SECONDS)  # a launcher names the dead rank as it ends
        code, output = self._process.returncode, self._log.read_text(errors="replace")
        if exit_cause.was_killed(code, output):
            rank = exit_cause.victim(output, {})
            return Killed(f"{'A rank' if rank is None else f'Rank {rank}'} of the engine")
        remedy = "" if hasattr(self, "worker_info") else f" {mpi.NO_START}"
        return ShardwrightError(
            f"A rank of the engine died.{remedy}\n{processes.last_lines(self._log)}"
        )

    def _reported_errors(self) -> Iterator[ShardwrightError]:
        for connection in self._connections:
            with contextlib.suppress(EOFError, OSError):
                while connection.poll():
                    if isinstance(message := connection.recv(), ShardwrightError):
                        yield message


def _timeout() -> float:
    text = os.environ.get(IDLE_VARIABLE, str(IDLE_SECONDS))
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise ShardwrightError(
        f"{IDLE_VARIABLE} cannot be '{text}'. It is seconds up to {_LONGEST_TIMEOUT}, or 0 for "
        "no limit."
    )


def _connection(peer: socket.socket, timeout: float) -> Connection:
    """With a limit on each read and write, for a rank that stops halfway through a message."""
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        peer.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", math.ceil(timeout), 0))
    return Connection(peer.detach())


def _see_off(process: subprocess.Popen[bytes], output: Path) -> None:
    deadline = time.monotonic() + _LEAVING_SECONDS  # ranks leave once their connections close
    while not mpi.ranks_have_left(process.pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    if text := output.read_text(errors="replace").strip():
        log.info("The ranks' output:\n%s", text)
