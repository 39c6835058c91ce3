"""The messages between the scheduler and the ranks."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from shardwright.engines.manifest import Manifest, settle_limits
from shardwright.formats.floats import Array
from shardwright.runtime.request import SamplingParams

FROM_DEVICE = -1
"""In place of a token: the one last sampled for this req_index, which the host has not seen yet."""


@dataclass(frozen=True)
class NewRequest:
    """A sequence takes a req_index."""

    req_index: int
    request: SamplingParams
    """Its settings, with the seed chosen."""
    prompt: list[int]
    """Only for a penalty."""
    output: list[int]
    """What it had generated before it was preempted, for a penalty."""
    frequencies: tuple[float, ...]
    reused_pages: list[int]


@dataclass(frozen=True)
class SchedulerOutput:
    tokens: Array
    """int32 [4, tokens]: ids, positions, req_indices and pages. One-token spans come first."""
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

    device: str | None = None
    cache_pages: int | None = None
    resident: bool = True
    max_seq_len: int | None = None
    max_batch_size: int | None = None
    kv_dtype: str | None = None
    dp: int | None = None

    def apply(self, manifest: Manifest) -> Manifest:
        """The manifest with these limits and replicas in place of the build's."""
        asked: dict[str, Any] = {
            name: value
            for name in ("max_seq_len", "max_batch_size", "kv_dtype")
            if (value := getattr(self, name)) is not None
        }
        parallel = replace(manifest.parallel, dp=self.dp or manifest.parallel.dp)
        limits = settle_limits(manifest.spec, vars(manifest.limits) | asked)
        return replace(manifest, limits=limits, parallel=parallel)


@dataclass(frozen=True)
class ModelOutput:
    """What the last pipeline stage answers to a step."""

    values: Array
    """[sampled, 2] tokens and log-probabilities, or [tokens, vocabulary] logits."""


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

    def collect(self) -> tuple[int, ModelOutput]:
        """A replica, and its oldest step's output."""

    def close(self) -> None: ...
