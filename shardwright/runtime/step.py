"""The messages between the scheduler and the ranks."""

from dataclasses import dataclass
from typing import Protocol

from shardwright.formats.floats import Array
from shardwright.runtime.request import Request

FROM_DEVICE = -1
"""In place of a token: the one last sampled for this slot, which the host has not seen yet."""


@dataclass(frozen=True)
class NewRequest:
    """A sequence takes a slot."""

    slot: int
    request: Request
    """Its settings, with the seed chosen. The prompt's tokens are there only for a penalty."""
    output: list[int]
    """What it had generated before it was preempted, for a penalty."""
    frequencies: tuple[float, ...]
    reused_pages: list[int]


@dataclass(frozen=True)
class SchedulerOutput:
    tokens: Array
    """int32 [4, tokens]: ids, positions, slots and pages. One-token spans come first."""
    lengths: Array
    """Of each span."""
    sampled: Array
    """The spans that end their sequence so far, and get a next token."""
    new_requests: list[NewRequest]
    wants_logits: bool = False
    """Answer with every token's logits in place of samples."""


@dataclass(frozen=True)
class LoadOptions:
    """How the ranks are to load the engine."""

    device: str
    cache_pages: int | None = None
    resident: bool = True


@dataclass(frozen=True)
class WorkerInfo:
    pages: int
    runs_ahead: bool
    """Whether it pays to send the next step before this one's tokens are back."""
    device: str
    memory_bytes: int


class Executor(Protocol):
    """The ranks of all replicas. Each replica answers its steps in order."""

    worker_info: WorkerInfo

    def submit(self, replica: int, step: SchedulerOutput) -> None: ...

    def collect(self) -> tuple[int, Array]:
        """A replica, and its oldest step's [sampled, 2] tokens and log-probabilities, or logits."""

    def close(self) -> None: ...
