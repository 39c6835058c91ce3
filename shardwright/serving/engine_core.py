"""The engine's process: it runs the requests that the HTTP process sends."""

import contextlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn

from shardwright.runtime.answers import NOT_FINITE, Answer
from shardwright.runtime.constraints import Constraint
from shardwright.runtime.engine import Engine
from shardwright.runtime.request import Request
from shardwright.serving.messages import (
    Abort,
    Failure,
    Finished,
    Load,
    Outputs,
    Ready,
    Submit,
    ToEngine,
)
from shardwright.system import processes
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.framing import Channel

_HEALTH_CHECK_SECONDS = 0.5
_COMPILE_CHECK_SECONDS = 0.001
_COMPILE_THREADS = 2


@dataclass(slots=True)
class _Job:
    """One choice of an HTTP request. Its times are by `time.monotonic`."""

    request_id: int
    request: Request
    submit: Submit
    group: int
    queued: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


class EngineCore:
    """The busy loop: it steps the engine while there is work, and reads messages between steps."""

    def __init__(self, engine: Engine, channel: Channel[ToEngine]) -> None:
        self._engine = engine
        self._channel = channel
        self._answers: dict[int, Answer] = {}
        self._jobs: dict[Answer, _Job] = {}
        self._compiler = ThreadPoolExecutor(_COMPILE_THREADS)
        self._compiling: dict[int, tuple[_Job, Future[Constraint | None]]] = {}
        self._processes = processes.tree(os.getpid())

    def run(self) -> NoReturn:
        """Raises EOFError or ConnectionError once the HTTP process closes the socket."""
        with contextlib.suppress(ShardwrightError):  # a request that needs it will be told
            self._engine.constraints.read_vocabulary()
        self._channel.send(_ready(self._engine))
        while True:
            wait = _COMPILE_CHECK_SECONDS if self._compiling else _HEALTH_CHECK_SECONDS
            if not (self._answers or self._channel.poll(wait) or self._compiling):
                self._check_ranks()
            while self._channel.poll():
                self._handle(self._channel.receive())
            outputs = Outputs()
            self._enqueue_compiled(outputs)
            self._step(outputs)
            outputs.free_pages, outputs.stats = self._engine.free_pages, self._engine.stats
            self._channel.send(outputs)

    def _handle(self, message: ToEngine) -> None:
        match message:
            case Submit(requests):
                start, group = self._engine.constraints.start, min(requests)
                for request_id, request in requests.items():
                    job = _Job(request_id, request, message, group)
                    if request.grammar:  # the running requests do not wait for it
                        self._compiling[request_id] = job, self._compiler.submit(start, request)
                    else:
                        self._enqueue(job, start(request))
            case Abort(request_ids):
                for request_id in self._compiling.keys() & request_ids:
                    self._compiling.pop(request_id)[1].cancel()
                for request_id in self._answers.keys() & request_ids:
                    self._drop(request_id)

    def _enqueue_compiled(self, outputs: Outputs) -> None:
        for job, compiled in [one for one in self._compiling.values() if one[1].done()]:
            del self._compiling[job.request_id]
            try:
                self._enqueue(job, compiled.result())
            except ShardwrightError as error:
                outputs.refused[job.request_id] = str(error)

    def _enqueue(self, job: _Job, constraint: Constraint | None) -> None:
        answer = self._engine.enqueue(job.request, constraint, job.submit.streamed, job.group)
        self._answers[job.request_id], self._jobs[answer] = answer, job
        job.queued = time.monotonic()

    def _step(self, outputs: Outputs) -> None:
        grown, now = self._engine.step(), time.monotonic()
        for answer in grown:
            job, completion = self._jobs[answer], answer.completion
            if job.first_token:
                outputs.token_seconds.append(now - job.last_token)
            else:
                job.first_token = now
                outputs.first_token_seconds.append(now - job.submit.arrived)
                outputs.prompt_tokens += answer.sequence.prompt_length
            job.last_token = now
            if completion.error not in (None, NOT_FINITE):
                outputs.refused[job.request_id] = str(completion.error)
            elif completion.finish_reason or answer.streamed:
                outputs.deltas[job.request_id] = answer.take_delta()
            if completion.finish_reason:
                if not completion.error:
                    outputs.finished[job.request_id] = _finished(job, answer)
                self._drop(job.request_id)

    def _drop(self, request_id: int) -> None:
        answer = self._answers.pop(request_id)
        del self._jobs[answer]
        self._engine.cancel(answer)

    def _check_ranks(self) -> None:
        """Only a step tells the engine that a rank has died, and why."""
        if not all(map(processes.is_alive, self._processes)):
            self._engine.generate([[0]], max_tokens=1)
            self._processes = list(filter(processes.is_alive, self._processes))


def _finished(job: _Job, answer: Answer) -> Finished:
    sequence = answer.sequence
    admitted = sequence.admitted_at or job.queued
    return Finished(
        prompt_tokens=sequence.prompt_length,
        cached_tokens=sequence.num_cached_tokens,
        generated_tokens=len(answer.completion.token_ids),
        seconds=job.last_token - job.submit.arrived,
        queue_seconds=admitted - job.queued,
        prefill_seconds=job.first_token - admitted,
        decode_seconds=job.last_token - job.first_token,
    )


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
