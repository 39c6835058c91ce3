"""The engine's process: `python -m shardwright.serving.engine_core SOCKET ENGINE [DEVICE]`."""

import contextlib
import os
import select
import socket
import sys
from typing import NoReturn

import psutil

from shardwright.runtime.answers import Answer
from shardwright.runtime.engine import Engine
from shardwright.serving import messages
from shardwright.serving.messages import Cancel, Failure, News, Order, Ready, Submit
from shardwright.system import processes
from shardwright.system.errors import ShardwrightError, describe

_IDLE_SECONDS = 0.5
_READ_BYTES = 1 << 20


class EngineCore:
    """Steps the engine for as long as it has work, and takes orders between steps."""

    def __init__(self, engine: Engine, server: socket.socket) -> None:
        self._engine, self._server = engine, server
        self._half_line = b""
        self._answers: dict[int, Answer] = {}
        self._request_ids: dict[Answer, int] = {}
        self._family = processes.tree(os.getpid())

    def run(self) -> NoReturn:
        """Raises ConnectionError once the server hangs up."""
        self._server.sendall(messages.line(_ready(self._engine)))
        while True:
            orders = self._new_orders(patience=0 if self._answers else _IDLE_SECONDS)
            for order in orders:
                self._obey(order)
            if orders or self._answers:
                self._step()
            else:
                self._check_ranks()

    def _new_orders(self, patience: float) -> list[Order]:
        if not select.select([self._server], [], [], patience)[0]:
            return []
        if not (data := self._server.recv(_READ_BYTES)):
            raise ConnectionError
        *lines, self._half_line = (self._half_line + data).split(b"\n")
        return [messages.orders.decode(line) for line in lines]

    def _obey(self, order: Order) -> None:
        match order:
            case Submit(requests, streamed):
                for request_id, request in requests.items():
                    answer = self._answers[request_id] = self._engine.submit(request, streamed)
                    self._request_ids[answer] = request_id
            case Cancel(request_ids):
                for request_id in self._answers.keys() & request_ids:
                    self._drop(request_id)

    def _step(self) -> None:
        pieces = {}
        for answer in self._engine.step():
            finished = answer.completion.finish_reason
            if finished or answer.streamed:
                pieces[self._request_ids[answer]] = answer.take_news()
            if finished:
                self._drop(self._request_ids[answer])
        self._server.sendall(messages.line(News(pieces, self._engine.free_pages)))

    def _drop(self, request_id: int) -> None:
        answer = self._answers.pop(request_id)
        del self._request_ids[answer]
        self._engine.cancel(answer)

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
                EngineCore(engine, server).run()
        except Exception as error:
            server.sendall(messages.line(Failure(describe(error))))
            if not isinstance(error, ShardwrightError | OSError):
                raise


if __name__ == "__main__":
    processes.become_worker()
    main(*sys.argv[1:])
