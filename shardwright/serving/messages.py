"""What the server and its engine's process say to each other: one JSON value a line."""

import msgspec

from shardwright.runtime.request import Completion, Request


class Submit(msgspec.Struct, tag=True):
    requests: dict[int, Request]
    """By request_id."""
    streamed: bool


class Cancel(msgspec.Struct, tag=True):
    request_ids: list[int]


class Ready(msgspec.Struct, tag=True):
    source: str
    slots: int
    """The requests that run at once, over all replicas."""
    longest: int
    pages: int
    caveat: str | None


class News(msgspec.Struct, tag=True):
    """All that one step added."""

    pieces: dict[int, Completion]
    free_pages: int


class Failure(msgspec.Struct, tag=True):
    error: str


Order = Submit | Cancel
Report = Ready | News | Failure

orders: msgspec.json.Decoder[Order] = msgspec.json.Decoder(Order)
reports: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)


def line(message: Order | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
