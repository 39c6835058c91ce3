"""A line of JSON on stdout for each request. It holds no text that a client has sent."""

import contextlib
import os
import queue
import sys
import threading
from datetime import UTC, datetime

import msgspec

from shardwright.serving.protocol import Json
from shardwright.serving.replies import Reply

_LINES_QUEUED = 10_000


class RequestLog:
    """A thread writes, and lines are dropped while it is stuck: a full pipe stops no request."""

    def __init__(self) -> None:
        self._lines: queue.Queue[bytes | None] = queue.Queue(_LINES_QUEUED)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, route: str, status: int, seconds: float, reply: Reply | None) -> None:
        line: Json = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "route": route,
            "status": status,
            "seconds": round(seconds, 3),
        }
        if reply:
            line |= {
                "id": reply.id,
                "prompt_tokens": reply.question.prompt_tokens,
                "completion_tokens": reply.generated,
                "finish_reasons": dict(reply.finish_reasons),
            }
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(timeout=1)

    def _write(self) -> None:
        while sys.stdout and (line := self._lines.get()):
            with contextlib.suppress(OSError):  # unbuffered, so that no lock is held at exit
                os.write(sys.stdout.fileno(), line)
