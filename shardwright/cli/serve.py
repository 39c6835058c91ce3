"""`shardwright serve`: an engine behind OpenAI's HTTP API."""

import argparse
import contextlib
import os
from importlib.util import find_spec
from pathlib import Path

from shardwright.cli import load_flags
from shardwright.serving.access import KEY_VARIABLE
from shardwright.system.errors import ShardwrightError

_EXTRA = ("fastapi", "httptools", "prometheus_client", "uvicorn", "uvloop")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 <= options.port <= 65535:
        parser.error("--port is from 0 to 65535")
    if options.max_queue < 0:
        parser.error("--max-queue is 0 or more")
    if not options.stall_timeout > 0:
        parser.error("--stall-timeout is more than 0")
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ShardwrightError(
            f"serve needs {', '.join(missing)}. In Shardwright's clone: pip install '.[serve]'"
        )
    from shardwright.serving.server import Settings, serve

    settings = Settings(
        engine=options.engine,
        load_options=load_flags.given(options),
        host=options.host,
        port=options.port,
        model_name=options.model_name,
        max_queue=options.max_queue,
        stall_seconds=options.stall_timeout,
        key=_key(),
    )
    with contextlib.suppress(KeyboardInterrupt):
        serve(settings)
    return 0


def _key() -> str | None:
    key = os.environ.pop(KEY_VARIABLE, None)  # the ranks have no use for it
    if key is not None and not key.strip():
        raise ShardwrightError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to ask none.")
    return key and key.strip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardwright serve",
        description="Serve OpenAI's completions, chat, responses and models endpoints.",
        epilog=f"With {KEY_VARIABLE} set, clients must send that key.",
    )
    parser.add_argument("engine", type=Path, help="the engine's folder")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument(
        "--port", type=int, default=8000, help="0 takes a free one; default: %(default)s"
    )
    parser.add_argument("--model-name", metavar="NAME", help="default: the name of its source")
    parser.add_argument(
        "--max-queue",
        type=int,
        default=1024,
        metavar="N",
        help="requests that may wait for a place in the batch; default: %(default)s",
    )
    parser.add_argument(
        "--stall-timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="/health fails once a step has taken this long; default: %(default)s",
    )
    load_flags.add_to(parser)
    return parser
