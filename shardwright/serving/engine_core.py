"""The engine's process: it runs the requests that the HTTP process sends."""

import contextlib
import os
from typing import NoReturn

from shardwright.runtime.answers import Answer
from shardwright.runtime.engine import Engine
from shardwright.serving.messages import Abort, Failure, Load, Outputs, Ready, Submit, ToEngine
from shardwright.system import processes
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.framing import Channel

_HEALTH_CHECK_SECONDS = 0.5


class EngineCore:
    """The busy loop: it steps the engine while there is work, and reads messages between steps."""

    def __init__(self, engine: Engine, channel: Channel[ToEngine]) -> None:
        self._engine = engine
        self._channel = channel
        self._answers: dict[int, Answer] = {}
        self._request_ids: dict[Answer, int] = {}
        self._processes = processes.tree(os.getpid())

    def run(self) -> NoReturn:
        """Raises EOFError or ConnectionError once the HTTP process closes the socket."""
        self._channel.send(_ready(self._engine))
        while True:
            if self._answers or self._channel.poll(_HEALTH_CHECK_SECONDS):
                while self._channel.poll():
                    self._handle(self._channel.receive())
                self._step()
            else:
                self._check_ranks()

    def _handle(self, message: ToEngine) -> None:
        match message:
            case Submit(requests, streamed):
                for request_id, request in requests.items():
                    answer = self._answers[request_id] = self._engine.submit(request, streamed)
                    self._request_ids[answer] = request_id
            case Abort(request_ids):
                for request_id in self._answers.keys() & request_ids:
                    self._drop(request_id)

    def _step(self) -> None:
        deltas = {}
        for answer in self._engine.step():
            finished = answer.completion.finish_reason
            if finished or answer.streamed:
                deltas[self._request_ids[answer]] = answer.take_delta()
            if finished:
                self._drop(self._request_ids[answer])
        self._channel.send(Outputs(deltas, self._engine.free_pages))

    def _drop(self, request_id: int) -> None:
        answer = self._answers.pop(request_id)
        del self._request_ids[answer]
        self._engine.cancel(answer)

    def _check_ranks(self) -> None:
        """Only a step tells the engine that a rank has died, and why."""
        if not all(map(processes.is_alive, self._processes)):
            self._engine.generate([[0]], max_tokens=1)
            self._processes = list(filter(processes.is_alive, self._processes))


def _ready(engine: Engine) -> Ready:
    manifest = engine.manifest
    return Ready(
        source=manifest.source,
        max_running=manifest.limits.max_batch_size * manifest.parallel.dp,
        max_seq_len=engine.prompts.longest,
        pages=engine.free_pages,
        caveat=engine.caveat,
    )


def main() -> None:
    channel = Channel[ToEngine](processes.parent_socket(), ToEngine)
    with channel, contextlib.suppress(EOFError, ConnectionError):
        load = channel.receive()
        assert isinstance(load, Load)
        try:
            with Engine.load(load.engine, **load.options) as engine:
                EngineCore(engine, channel).run()
        except Exception as error:
            channel.send(Failure(describe(error)))
            if not isinstance(error, ShardwrightError | OSError):
                raise
