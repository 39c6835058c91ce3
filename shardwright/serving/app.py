"""The endpoints."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardwright.runtime.prompts import Prompts
from shardwright.serving import metrics, protocol, tokenizing
from shardwright.serving.access import Access
from shardwright.serving.engine_client import Call, EngineClient
from shardwright.serving.errors import CLIENT_LEFT, ApiError
from shardwright.serving.protocol import Json
from shardwright.serving.replies import ChatReply, CompletionReply, Reply
from shardwright.serving.request_log import RequestLog
from shardwright.serving.responses_protocol import read_response
from shardwright.serving.responses_reply import ResponseReply
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import grammars

T = TypeVar("T")

_BODY_BYTES = 1 << 20
_BODY_BYTES_A_TOKEN = 32
_QUICK_BYTES = 4096  # a longer body is read in a thread, so that the streams go on meanwhile
_LARGE_BYTES = 1 << 16
_PROBES = ("/health", "/metrics")
_METHODS = ("GET", "POST")
_CLIENT_LEFT = CLIENT_LEFT, "The client has left."
_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _Events(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Skip Starlette's disconnect listener: `Api` has one for streamed and whole answers."""
        await self.stream_response(send)


@dataclass
class Api:
    engine: EngineClient
    prompts: Prompts
    access: Access
    log: RequestLog
    stall_seconds: float
    _started: int = field(default_factory=lambda: int(time.time()))
    _watchers: set[asyncio.Task[None]] = field(default_factory=set)
    _readers: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(2))
    _large_reader: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    """One thread, as reading a body takes many times its size. No small one waits for it."""
    _routes: set[str] = field(default_factory=set)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.get("/health")(self.health)
        # A plain route skips FastAPI's dependency injection, which slows a burst of requests.
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/chat/completions", self.chat, ["POST"])
        app.add_route("/v1/responses", self.responses, ["POST"])
        app.add_route("/tokenize", self.tokenize, ["POST"])
        app.add_route("/detokenize", self.detokenize, ["POST"])
        app.add_route("/metrics", self.metrics, ["GET"])
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.one_model)
        self._routes = {getattr(route, "path", "") for route in app.routes}
        app.add_middleware(self._guard)
        for kind in (ApiError, ShardwrightError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        return app

    async def health(self) -> Json:
        self.engine.require_room(0)
        if (seconds := self.engine.silent_seconds) > self.stall_seconds:
            raise ApiError(503, f"The engine has made no progress for {seconds:.0f} s.")
        return {
            "status": "ok",
            "requests": self.engine.load,
            "capacity": self.engine.capacity,
            "free_pages": self.engine.free_pages,
            "pages": self.engine.ready.pages,
        }

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.one_model(self.engine.model)]}

    async def one_model(self, name: str) -> Json:
        if name != self.engine.model:
            raise ApiError(404, f"This server has one model, {self.engine.model}.")
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "shardwright",
            "max_model_len": self.prompts.longest,
        }

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, protocol.read_completion, CompletionReply)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, protocol.read_chat, ChatReply)

    async def responses(self, request: Request) -> Response:
        return await self._answer(request, read_response, ResponseReply)

    async def tokenize(self, request: Request) -> Response:
        return _json(await self._read(tokenizing.tokenize, await self._body(request)))

    async def detokenize(self, request: Request) -> Response:
        return _json(await self._read(tokenizing.detokenize, await self._body(request)))

    async def metrics(self, request: Request) -> Response:
        return Response(self.engine.metrics.text(), media_type=metrics.CONTENT_TYPE)

    def _guard(self, app: ASGIApp) -> ASGIApp:
        """Checks a request's access, and reports how it ended."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            request, responder, status = Request(scope), app, 500
            request.state.arrived, request.state.reply = time.monotonic(), None

            async def send_and_note(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                if scope["path"] != "/health":
                    self.access.check(request.headers)
            except ApiError as error:
                responder = await _refuse(request, error)
            try:
                await responder(scope, receive, send_and_note)
            finally:
                self._report(request, status)

        return guarded

    def _report(self, request: Request, status: int) -> None:
        reply: Reply | None = request.state.reply
        status = reply.error.status if reply and reply.error else status
        # A client chooses its path and method, so only ours become labels or reach the log.
        path = request.scope["path"] if request.scope["path"] in self._routes else "other"
        method = request.method if request.method in _METHODS else "other"
        if path not in _PROBES or status != 200:
            self.engine.metrics.http_requests.labels(method, path, f"{status // 100}xx").inc()
            self.log.add(path, status, time.monotonic() - request.state.arrived, reply)

    async def _answer(
        self,
        request: Request,
        read: Callable[[bytes, Prompts], protocol.Question],
        kind: type[Reply],
    ) -> Response:
        body = await self._body(request)
        self.engine.require_room(1)  # a full server spends no time on tokenizing
        question = await self._read(read, body)
        if grammar := question.requests[0].grammar:  # now, while a stream can still be refused
            await self._in_thread(lambda: grammars.check(grammar), len(grammar))
        call = self.engine.submit(question.requests, question.stream, request.state.arrived)
        self._watchers.add(watcher := asyncio.create_task(self._cancel_at_the_end(request, call)))
        watcher.add_done_callback(self._watchers.remove)
        reply = request.state.reply = kind(question, self.engine.model, self.prompts.tokenizer)
        if question.stream:
            return _Events(reply.events(call), headers=_EVENT_HEADERS)
        return Response(await reply.whole(call), media_type="application/json")

    async def _read(self, read: Callable[[bytes, Prompts], T], body: bytes) -> T:
        if len(body) <= _QUICK_BYTES:
            return read(body, self.prompts)
        return await self._in_thread(lambda: read(body, self.prompts), len(body))

    async def _in_thread(self, work: Callable[[], T], size: int) -> T:
        threads = self._large_reader if size > _LARGE_BYTES else self._readers
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def _body(self, request: Request) -> bytes:
        limit, body = _BODY_BYTES + _BODY_BYTES_A_TOKEN * self.prompts.longest, bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise ApiError(413, f"The request is past this engine's limit of {limit:,} bytes.")
        return bytes(body)

    async def _cancel_at_the_end(self, request: Request, call: Call) -> None:
        """After the body, ASGI has one more message: that the client left or the response ended."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.engine.cancel(call, ApiError(*_CLIENT_LEFT))


def _json(body: Json) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _refuse(request: Request, cause: Exception) -> Response:
    match cause:
        case ApiError():
            error = cause
        case HTTPException():
            message = f"{cause.detail}: {request.method} {request.scope['path']}"
            error = ApiError(cause.status_code, message, cause.headers)
        case ClientDisconnect():
            error = ApiError(*_CLIENT_LEFT)
        case _:
            error = ApiError(400, str(cause))
    return JSONResponse(error.body, error.status, error.headers)
