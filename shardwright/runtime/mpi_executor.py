"""Starting an engine's ranks under MPI, and talking to them over a private Unix socket."""

import contextlib
import logging
import math
import os
import socket
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardwright.models.parallel import Parallel
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.rank_messages import Execute, Failure, FromRank, Load, Output, Ready
from shardwright.runtime.step import ModelOutput, SchedulerOutput
from shardwright.system import cleanup, framing, mpi, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.framing import Channel
from shardwright.system.processes import (
    IDLE_SECONDS,
    IDLE_VARIABLE,
    SupervisedProcess,
    python_command,
)

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 2
_LAUNCHER_EXIT_SECONDS = 10
_MAX_TIMEOUT = 1_000_000


class MpiExecutor:
    def __init__(self, engine: Path, parallel: Parallel, options: LoadOptions) -> None:
        self._parallel = parallel
        self._timeout = _idle_timeout()
        self._channels: list[Channel[FromRank]] = []
        self._cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._cleanup.close)
        try:
            self._start(engine, options)
            ready = self._await_ready()
        except BaseException:
            self.close()
            raise
        self._channels.sort(key=lambda channel: ready[channel].rank)
        ranks = [message.worker_info for message in ready.values()]
        self.worker_info = replace(
            ranks[0],
            memory_bytes=max(rank.memory_bytes for rank in ranks),
            measured_bytes=max(rank.measured_bytes for rank in ranks),
        )

    def submit(self, replica: int, step: SchedulerOutput) -> None:
        size = self._parallel.ranks
        frame = framing.encode(Execute(step))
        with contextlib.suppress(OSError):  # collect() reports why the rank has gone
            for channel in self._channels[replica * size : (replica + 1) * size]:
                channel.send_frame(frame)

    def collect(self) -> tuple[int, ModelOutput]:
        channel, message = self._receive()
        assert isinstance(message, Output)
        return self._channels.index(channel) // self._parallel.ranks, message.output

    def _start(self, engine: Path, options: LoadOptions) -> None:
        # Only our user can enter this folder, so only our ranks can reach the socket in it.
        folder = self._cleanup.enter_context(cleanup.private_folder())
        address = str(folder / "socket")
        world = self._parallel.world
        threads = max(1, resources.cores() // world)
        command = python_command("shardwright.runtime.rank_process", address, threads=threads)
        with socket.create_server(address, family=socket.AF_UNIX, backlog=world) as listener:
            self._launcher = SupervisedProcess(mpi.launch(command, world, folder))
            self._cleanup.callback(_shut_down, self._launcher)
            self._accept(listener, Load(engine.resolve(), options, folder / "rendezvous"))

    def _accept(self, listener: socket.socket, load: Load) -> None:
        listener.settimeout(0.1)
        deadline = time.monotonic() + (self._timeout or math.inf)
        while len(self._channels) < self._parallel.world:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                if self._launcher.wait(0):
                    raise self._death_error() from None
                if time.monotonic() > deadline:
                    raise self._hang_error() from None
                continue
            connection.settimeout(self._timeout)  # a rank may hang halfway through a message
            channel = self._cleanup.enter_context(Channel[FromRank](connection, FromRank))
            self._channels.append(channel)
            with contextlib.suppress(OSError):  # _await_ready() reports why the rank has gone
                channel.send(load)

    def _await_ready(self) -> dict[Channel[FromRank], Ready]:
        ready: dict[Channel[FromRank], Ready] = {}
        while len(ready) < len(self._channels):
            channel, message = self._receive()
            assert isinstance(message, Ready)
            ready[channel] = message
        return ready

    def _receive(self) -> tuple[Channel[FromRank], Ready | Output]:
        """The next message from any rank. If one has failed, close the engine and raise why."""
        try:
            if not (readable := framing.readable(self._channels, self._timeout)):
                raise TimeoutError
            message = readable[0].receive()
            if not isinstance(message, Failure):
                return readable[0], message
            error = ShardwrightError(message.error)
        except TimeoutError:
            error = self._hang_error()
        except (EOFError, OSError):
            error = self._death_error()
        self.close()
        raise error

    def _hang_error(self) -> ShardwrightError:
        return ShardwrightError(
            f"A rank of the engine hangs: no answer came for {self._timeout:g} s. If it was only "
            f"slow, raise {IDLE_VARIABLE}, or in a build launcher.idle_timeout."
        )

    def _death_error(self) -> ShardwrightError:
        """The error of the rank that failed first: the launcher then ends the others."""
        if failure := next(self._unread_failures(), None):
            return ShardwrightError(failure.error)
        self._launcher.wait(_LAUNCHER_EXIT_SECONDS)  # it names the dead rank as it exits
        cause = self._launcher.stop()
        rank = cause.killed_rank({})
        who = "A rank" if rank is None else f"Rank {rank}"
        remedy = "" if hasattr(self, "worker_info") else mpi.NO_START
        return cause.error(f"{who} of the engine", remedy=remedy)

    def _unread_failures(self) -> Iterator[Failure]:
        for channel in self._channels:
            with contextlib.suppress(EOFError, OSError):
                while channel.poll():
                    if isinstance(message := channel.receive(), Failure):
                        yield message


def _idle_timeout() -> float | None:
    text = os.environ.get(IDLE_VARIABLE, str(IDLE_SECONDS))
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _MAX_TIMEOUT:
            return float(text) or None
    raise ShardwrightError(
        f"{IDLE_VARIABLE} cannot be '{text}'. It is seconds up to {_MAX_TIMEOUT}, or 0 for "
        "no limit."
    )


def _shut_down(launcher: SupervisedProcess) -> None:
    with launcher:
        launcher.wait(_SHUTDOWN_SECONDS, ranks_finished=True)  # they exit once their sockets close
        if output := launcher.stop().output.strip():
            log.info("The ranks' output:\n%s", output)
