"""The server's side of the engine: it sends requests there, and routes the outputs back."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Self

from shardwright.runtime.request import Completion, Request
from shardwright.serving.errors import CLIENT_LEFT, ApiError
from shardwright.serving.messages import Abort, Failure, FromEngine, Outputs, Ready, Submit
from shardwright.serving.metrics import Metrics
from shardwright.serving.process import EngineProcess
from shardwright.system import framing
from shardwright.system.errors import ShardwrightError


class Call:
    """The answers to one HTTP request, one for each of its choices."""

    def __init__(self, request_ids: Sequence[int]) -> None:
        self.unfinished = {request_id: choice for choice, request_id in enumerate(request_ids)}
        self.cached_tokens = [0] * len(request_ids)
        """Of each finished choice's prompt."""
        self._unread: dict[int, Completion] = {}
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def add(self, request_id: int, delta: Completion) -> None:
        """Unread deltas are merged, so a slow client holds no more memory than its answer."""
        choice = (
            self.unfinished.pop(request_id) if delta.finish_reason else self.unfinished[request_id]
        )
        if (unread := self._unread.setdefault(choice, delta)) is not delta:
            unread.extend(delta)
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.unfinished = {}
        self._error = error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[tuple[int, Completion]]:
        while self.unfinished or self._unread:
            await self._changed.wait()
            self._changed.clear()
            unread, self._unread = self._unread, {}
            for item in unread.items():
                yield item
        if self._error:
            raise self._error


class EngineClient:
    @classmethod
    async def connect(cls, process: EngineProcess, max_queue: int, model: str | None) -> Self:
        """Wait for the engine to load."""
        reader, writer = await asyncio.open_connection(sock=process.connection)
        messages = _read_messages(reader, process)
        ready = await anext(messages)
        assert isinstance(ready, Ready)
        return cls(ready, messages, writer, max_queue, model or _name(ready.source))

    def __init__(
        self,
        ready: Ready,
        messages: AsyncIterator[FromEngine],
        writer: asyncio.StreamWriter,
        max_queue: int,
        model: str,
    ) -> None:
        self.ready, self.model = ready, model
        self.metrics = Metrics(model, ready.pages)
        self.free_pages = ready.pages
        self.capacity = ready.max_running + max_queue
        self._messages = messages
        self._writer = writer
        self._calls: dict[int, Call] = {}
        self._request_ids = itertools.count()
        self._closed: str | None = None
        self._last_heard = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        """Since the engine last finished a step, or said that it is idle."""
        return time.monotonic() - self._last_heard

    @property
    def load(self) -> int:
        """The choices that run or wait."""
        return len(self._calls)

    def require_room(self, choices: int) -> None:
        if self._closed:
            raise ApiError(503, self._closed)
        if choices > self.capacity:
            raise ApiError(
                400, f"This asks for {choices} answers, and the server holds {self.capacity}."
            )
        if self.load + choices > self.capacity:
            message = f"The queue is full, with {self.load} requests. Try again shortly."
            raise ApiError(429, message, {"Retry-After": "1"})

    def submit(self, requests: Sequence[Request], streamed: bool, arrived: float) -> Call:
        self.require_room(len(requests))
        by_id = {next(self._request_ids): request for request in requests}
        self._writer.write(framing.encode(Submit(by_id, streamed, arrived)))
        call = Call(list(by_id))
        self._calls |= dict.fromkeys(by_id, call)
        return call

    def cancel(self, call: Call, error: ApiError) -> None:
        if request_ids := list(call.unfinished):
            for request_id in request_ids:
                del self._calls[request_id]
            self.metrics.ended["abort" if error.status == CLIENT_LEFT else "error"].inc(
                len(request_ids)
            )
            call.fail(error)
            if not self._closed:
                self._writer.write(framing.encode(Abort(request_ids)))

    def close(self, reason: str) -> None:
        """End every open request with this error, refuse new ones, and let the engine exit."""
        self._closed = self._closed or reason
        for call in set(self._calls.values()):
            self.cancel(call, ApiError(503, reason))
        self._writer.close()

    async def deliver(self) -> str:
        """Route the engine's outputs to their calls until it ends, and return why it did."""
        try:
            while isinstance(outputs := await anext(self._messages), Outputs):
                self.free_pages, self._last_heard = outputs.free_pages, time.monotonic()
                self.metrics.record(outputs)
                self._route(outputs)
            raise AssertionError(outputs)
        except ShardwrightError as error:
            self.close(str(error))
            return str(error)

    def _route(self, outputs: Outputs) -> None:
        for request_id, reason in outputs.refused.items():
            if call := self._calls.get(request_id):
                self.cancel(call, ApiError(400, reason))
        for request_id, delta in outputs.deltas.items():
            if (call := self._calls.get(request_id)) is None:  # cancelled while its step ran
                continue
            if delta.error:
                self.cancel(call, ApiError(500, delta.error))
                continue
            if delta.finish_reason:
                choice = call.unfinished[request_id]
                call.cached_tokens[choice] = outputs.finished[request_id].cached_tokens
                self.metrics.ended[delta.finish_reason].inc()
                del self._calls[request_id]
            call.add(request_id, delta)


def _name(source: str) -> str:
    """A Hub id, or a folder's name. Clients have no use for its path."""
    return Path(source).name if source.startswith("/") else source


async def _read_messages(
    reader: asyncio.StreamReader, process: EngineProcess
) -> AsyncIterator[FromEngine]:
    """Ends by raising the engine's error."""
    decoder = framing.Decoder[FromEngine](FromEngine)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = await decoder.read(reader)
            if isinstance(message, Failure):
                raise ShardwrightError(message.error)
            yield message
    raise await asyncio.to_thread(process.death_error)
