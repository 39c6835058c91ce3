"""What the HTTP process and the engine's process send each other."""

from pathlib import Path
from typing import Any

import msgspec

from shardwright.runtime.request import Completion, Request
from shardwright.runtime.scheduler import SchedulerStats


class Load(msgspec.Struct, tag=True):
    """The first message to the engine's process."""

    engine: Path
    options: dict[str, Any]
    """Keywords of `Engine.load`."""


class Submit(msgspec.Struct, tag=True):
    requests: dict[int, Request]
    """By request_id."""
    streamed: bool
    arrived: float
    """By `time.monotonic`, which a machine's processes share."""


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


class Finished(msgspec.Struct):
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    seconds: float
    """From its arrival."""
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float


class Outputs(msgspec.Struct, tag=True):
    """What one step added. An idle engine sends empty ones, as a heartbeat."""

    free_pages: int = 0
    stats: SchedulerStats = msgspec.field(default_factory=SchedulerStats)
    """Summed over the replicas."""
    deltas: dict[int, Completion] = {}
    """By request_id, like the two below."""
    finished: dict[int, Finished] = {}
    refused: dict[int, str] = {}
    """Those whose grammar failed, at the start or later."""
    prompt_tokens: int = 0
    """Of the requests that got their first token."""
    first_token_seconds: list[float] = []
    token_seconds: list[float] = []
    """For each later token, the time since the one before."""


class Failure(msgspec.Struct, tag=True):
    error: str


ToEngine = Load | Submit | Abort
FromEngine = Ready | Outputs | Failure
