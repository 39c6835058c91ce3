"""What the HTTP process and the engine's process send each other."""

from pathlib import Path
from typing import Any

import msgspec

from shardwright.runtime.request import Completion, Request


class Load(msgspec.Struct, tag=True):
    """The first message to the engine's process."""

    engine: Path
    options: dict[str, Any]
    """Keywords of `Engine.load`."""


class Submit(msgspec.Struct, tag=True):
    requests: dict[int, Request]
    """By request_id."""
    streamed: bool


class Abort(msgspec.Struct, tag=True):
    request_ids: list[int]


class Ready(msgspec.Struct, tag=True):
    """The reply to Load."""

    source: str
    max_running: int
    """The requests that run at once, over all replicas."""
    max_seq_len: int
    pages: int
    caveat: str | None


class Outputs(msgspec.Struct, tag=True):
    """What one step added."""

    deltas: dict[int, Completion]
    """By request_id."""
    free_pages: int


class Failure(msgspec.Struct, tag=True):
    error: str


ToEngine = Load | Submit | Abort
FromEngine = Ready | Outputs | Failure
