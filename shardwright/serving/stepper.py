"""The engine's process: `python -m shardwright.serving.stepper SOCKET ENGINE [DEVICE]`."""

import contextlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Iterator

import psutil

from shardwright.pipelines.system import processes
from shardwright.pipelines.system.errors import ShardwrightError, describe
from shardwright.runtime.answers import Answer
from shardwright.runtime.engine import Engine
from shardwright.serving import messages
from shardwright.serving.messages import Cancel, Failure, News, Order, Ready, Submit

_IDLE_SECONDS = 0.5


class Stepper:
    """Steps the engine for as long as it has work, and takes orders between steps."""

    def __init__(self, engine: Engine, server: socket.socket) -> None:
        self._engine, self._server = engine, server
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._answers: dict[int, Answer] = {}
        self._tickets: dict[Answer, int] = {}
        self._family = processes.tree(os.getpid())

    def run(self) -> None:
        """Returns once the server hangs up."""
        engine = self._engine
        threading.Thread(target=self._listen, daemon=True).start()
        self._server.sendall(messages.line(_ready(engine)))
        while True:
            for order in self._new_orders():
                match order:
                    case Submit(requests, streamed):
                        for ticket, request in requests.items():
                            answer = self._answers[ticket] = engine.submit(request, streamed)
                            self._tickets[answer] = ticket
                    case Cancel(tickets):
                        for ticket in self._answers.keys() & tickets:
                            self._drop(ticket)
                    case None:
                        return
            self._step()

    def _step(self) -> None:
        pieces = {}
        for answer in self._engine.step():
            finished = answer.completion.finish_reason
            if finished or answer.streamed:
                pieces[self._tickets[answer]] = answer.take_news()
            if finished:
                self._drop(self._tickets[answer])
        self._server.sendall(messages.line(News(pieces, self._engine.free_pages)))

    def _drop(self, ticket: int) -> None:
        answer = self._answers.pop(ticket)
        del self._tickets[answer]
        self._engine.cancel(answer)

    def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            for line in self._server.makefile("rb"):
                if line.endswith(b"\n"):
                    self._orders.put(messages.orders.decode(line))
        self._orders.put(None)

    def _new_orders(self) -> Iterator[Order | None]:
        """Those that have come. With nothing to do, it waits for one."""
        while not self._answers and self._orders.empty():
            try:
                yield self._orders.get(timeout=_IDLE_SECONDS)
                break
            except queue.Empty:
                self._check_ranks()
        while not self._orders.empty():
            yield self._orders.get()

    def _check_ranks(self) -> None:
        """Only a step tells the engine that a rank has died, and why."""
        if not all(map(_alive, self._family)):
            self._engine.generate([[0]], max_tokens=1)
            self._family = list(filter(_alive, self._family))


def _ready(engine: Engine) -> Ready:
    manifest = engine.manifest
    slots = manifest.limits.max_batch_size * manifest.parallel.dp
    return Ready(manifest.source, slots, engine.prompts.longest, engine.free_pages, engine.caveat)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main(descriptor: str, folder: str, device: str | None = None) -> None:
    with socket.socket(fileno=int(descriptor)) as server, contextlib.suppress(ConnectionError):
        try:
            with Engine.load(folder, device=device) as engine:
                Stepper(engine, server).run()
        except Exception as error:
            server.sendall(messages.line(Failure(describe(error))))
            if not isinstance(error, ShardwrightError | OSError):
                raise


if __name__ == "__main__":
    processes.become_worker()
    main(*sys.argv[1:])
