"""The server's side of the engine: it sends requests there, and hands out what comes back."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Self

from shardwright.runtime.request import Completion, Request
from shardwright.serving import messages
from shardwright.serving.errors import ApiError
from shardwright.serving.messages import Cancel, Failure, News, Ready, Report, Submit
from shardwright.serving.process import EngineProcess
from shardwright.system.errors import ShardwrightError

_LONGEST_LINE = 1 << 30


class Call:
    """The answers to one HTTP request, one for each of its choices."""

    def __init__(self, request_ids: Sequence[int]) -> None:
        self.unfinished = {request_id: choice for choice, request_id in enumerate(request_ids)}
        self._unread: dict[int, Completion] = {}
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def add(self, request_id: int, piece: Completion) -> None:
        """Pieces that wait for a slow client are joined, so it costs no more than its answer."""
        choice = (
            self.unfinished.pop(request_id) if piece.finish_reason else self.unfinished[request_id]
        )
        if (unread := self._unread.setdefault(choice, piece)) is not piece:
            unread.text += piece.text
            unread.token_ids += piece.token_ids
            unread.logprobs += piece.logprobs
            unread.finish_reason = piece.finish_reason
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self.unfinished, self._error = {}, error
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
    async def connect(cls, process: EngineProcess, max_queue: int) -> Self:
        """Wait for the engine to load."""
        reader, writer = await asyncio.open_connection(sock=process.connection, limit=_LONGEST_LINE)
        reports = _reports(reader, process)
        ready = await anext(reports)
        assert isinstance(ready, Ready)
        return cls(ready, reports, writer, max_queue)

    def __init__(
        self,
        ready: Ready,
        reports: AsyncIterator[Report],
        writer: asyncio.StreamWriter,
        max_queue: int,
    ) -> None:
        self.ready, self.free_pages = ready, ready.pages
        self.capacity = ready.slots + max_queue
        self._reports, self._writer = reports, writer
        self._calls: dict[int, Call] = {}
        self._request_ids = itertools.count()
        self._closed: str | None = None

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

    def submit(self, requests: Sequence[Request], streamed: bool) -> Call:
        self.require_room(len(requests))
        ticketed = {next(self._request_ids): request for request in requests}
        self._writer.write(messages.line(Submit(ticketed, streamed)))
        call = Call(list(ticketed))
        self._calls |= dict.fromkeys(ticketed, call)
        return call

    def cancel(self, call: Call, error: ApiError) -> None:
        if request_ids := list(call.unfinished):
            for request_id in request_ids:
                del self._calls[request_id]
            call.fail(error)
            if not self._closed:
                self._writer.write(messages.line(Cancel(request_ids)))

    def close(self, reason: str) -> None:
        """End every open request with this error, take no other, and let the engine go."""
        self._closed = self._closed or reason
        for call in set(self._calls.values()):
            self.cancel(call, ApiError(503, reason))
        self._writer.close()

    async def deliver(self) -> str:
        """Hand out the engine's news until it ends, and say why it did."""
        try:
            while isinstance(news := await anext(self._reports), News):
                self.free_pages = news.free_pages
                for request_id, piece in news.pieces.items():
                    self._hand_out(request_id, piece)
            raise AssertionError(news)
        except ShardwrightError as error:
            self.close(str(error))
            return str(error)

    def _hand_out(self, request_id: int, piece: Completion) -> None:
        if (call := self._calls.get(request_id)) is None:  # cancelled while its step ran
            return
        if piece.error:
            self.cancel(call, ApiError(500, piece.error))
            return
        call.add(request_id, piece)
        if piece.finish_reason:
            del self._calls[request_id]


async def _reports(reader: asyncio.StreamReader, process: EngineProcess) -> AsyncIterator[Report]:
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            report = messages.reports.decode(await reader.readuntil())
            if isinstance(report, Failure):
                raise ShardwrightError(report.error)
            yield report
    raise ShardwrightError(await asyncio.to_thread(process.cause_of_death))
