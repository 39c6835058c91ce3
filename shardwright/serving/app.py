"""The endpoints."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from shardwright.runtime.prompts import Prompts
from shardwright.serving import protocol
from shardwright.serving.access import Access
from shardwright.serving.engine_client import Call, EngineClient
from shardwright.serving.errors import ApiError
from shardwright.serving.replies import ChatReply, CompletionReply, Json, Reply
from shardwright.system.errors import ShardwrightError

_BODY_BYTES = 1 << 20
_BODY_BYTES_A_TOKEN = 32
_QUICK_BYTES = 4096  # a longer body is read in a thread, so that the streams go on meanwhile
_CLIENT_LEFT = 499, "The client has left."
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
    model: str
    access: Access
    _started: int = field(default_factory=lambda: int(time.time()))
    _watchers: set[asyncio.Task[None]] = field(default_factory=set)
    _reader: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    """One thread: parsing and tokenizing a body take many times its size."""

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        app.get("/health")(self.health)
        # A plain route skips FastAPI's dependency injection, which slows a burst of requests.
        app.add_route("/v1/completions", self.completions, ["POST"])
        app.add_route("/v1/chat/completions", self.chat, ["POST"])
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.one_model)
        app.add_middleware(self._guard)
        for kind in (ApiError, ShardwrightError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        return app

    async def health(self) -> Json:
        self.engine.require_room(0)
        return {
            "status": "ok",
            "requests": self.engine.load,
            "capacity": self.engine.capacity,
            "free_pages": self.engine.free_pages,
            "pages": self.engine.ready.pages,
        }

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.one_model(self.model)]}

    async def one_model(self, name: str) -> Json:
        if name != self.model:
            raise ApiError(404, f"This server has one model, {self.model}.")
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

    def _guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            request, responder = Request(scope), app
            try:
                if scope["path"] != "/health":
                    self.access.check(request.headers)
            except ApiError as error:
                responder = await _refuse(request, error)
            await responder(scope, receive, send)

        return guarded

    async def _answer(
        self,
        request: Request,
        read: Callable[[bytes, Prompts], protocol.Question],
        kind: type[Reply],
    ) -> Response:
        body = await self._body(request)
        self.engine.require_room(1)  # a full server spends no time on tokenizing
        if len(body) <= _QUICK_BYTES:
            question = read(body, self.prompts)
        else:
            question = await asyncio.get_running_loop().run_in_executor(
                self._reader, read, body, self.prompts
            )
        call = self.engine.submit(question.requests, question.stream)
        self._watchers.add(watcher := asyncio.create_task(self._cancel_at_the_end(request, call)))
        watcher.add_done_callback(self._watchers.remove)
        reply = kind(question, self.model, self.prompts.tokenizer)
        if question.stream:
            return _Events(reply.events(call), headers=_EVENT_HEADERS)
        return Response(await reply.whole(call), media_type="application/json")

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
