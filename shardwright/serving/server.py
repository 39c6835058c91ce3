"""The server's lifecycle: bind, load the engine, serve, and stop on a signal or with the engine."""

import asyncio
import contextlib
import ipaddress
import logging
import resource
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvicorn
import uvloop

from shardwright.engines.folder import read_manifest
from shardwright.runtime.chat import Chat
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.prompts import Prompts
from shardwright.serving.access import KEY_VARIABLE, Access
from shardwright.serving.app import Api
from shardwright.serving.engine_client import EngineClient
from shardwright.serving.messages import Load
from shardwright.serving.process import EngineProcess, engine_process
from shardwright.serving.request_log import RequestLog
from shardwright.system.errors import ShardwrightError

_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    engine: Path
    load_options: dict[str, Any]
    """Keywords of `Engine.load`."""
    host: str
    port: int
    model_name: str | None
    max_queue: int
    stall_seconds: float
    key: str | None = field(repr=False)


def serve(settings: Settings) -> None:
    """Raises KeyboardInterrupt once a signal has stopped it, or the error that ended the engine."""
    manifest = LoadOptions(**settings.load_options).apply(read_manifest(settings.engine))
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # one for each client
    with (
        _bind(settings.host, settings.port) as listener,
        engine_process(Load(settings.engine, settings.load_options)) as process,
    ):
        prompts = Prompts.of(settings.engine, manifest)
        with contextlib.suppress(ShardwrightError):
            Chat([{"role": "user", "content": ""}]).render(prompts)  # its first use takes seconds
        uvloop.run(_serve(settings, listener, process, prompts))


def _bind(host: str, port: int) -> socket.socket:
    """Before the engine loads, which can take minutes. Nothing is accepted until it has."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ShardwrightError(
            f"Cannot listen on {host}, port {port}: {error.args[-1]}. "
            "Choose another --host or --port."
        ) from None
    return listener


async def _serve(
    settings: Settings, listener: socket.socket, process: EngineProcess, prompts: Prompts
) -> None:
    engine = await EngineClient.connect(process, settings.max_queue, settings.model_name)
    if engine.ready.caveat:
        print(engine.ready.caveat, file=sys.stderr)
    access = Access(settings.key, ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
    if not (access.key or access.loopback):
        print(f"warning: anyone who can reach it may use it. Set {KEY_VARIABLE}.", file=sys.stderr)
    prompts, log = prompts.within(engine.ready.max_seq_len), RequestLog()
    server = _Server(Api(engine, prompts, access, log, settings.stall_seconds))
    delivery = asyncio.create_task(engine.deliver())
    delivery.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([listener])
    raise ShardwrightError(await delivery)


def _is_worth_logging(entry: logging.LogRecord) -> bool:
    """A request that a second Ctrl-C cancels is not an error."""
    return not (entry.exc_info and entry.exc_info[0] is asyncio.CancelledError)


class _Server(uvicorn.Server):
    def __init__(self, api: Api) -> None:
        config = uvicorn.Config(
            api.app(),
            http="httptools",
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # past the time for which clients and proxies keep a connection
            timeout_graceful_shutdown=_GRACE_SECONDS + 2,
        )
        super().__init__(config)
        self._api = api
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            print(f"Serving {self._api.engine.model} at http://{address}/v1", file=sys.stderr)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        close = self._api.engine.close
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, close, "The server is stopping.")
        await super().shutdown(sockets)
        self._api.log.close()  # before uvicorn raises the signal again
