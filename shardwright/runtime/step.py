"""The messages between the scheduler and the ranks. msgspec decodes them by their annotations."""

from dataclasses import dataclass, field
from typing import Protocol

from shardwright.formats.floats import Array
from shardwright.runtime.request import SamplingParams

FROM_DEVICE = -1
"""In place of a token: the one last sampled for this request, which the host has not seen yet."""


Frequencies = tuple[tuple[float, ...], ...]
"""For each of the model's ropes."""


@dataclass(frozen=True, kw_only=True)
class NewRequest:
    """A sequence starts to run, for the first time or after it was preempted."""

    req_index: int
    params: SamplingParams
    """With the seed chosen."""
    prompt: list[int]
    """Empty unless it has a penalty, and so is `output`."""
    output: list[int]
    frequencies: Frequencies
    cached_blocks: list[list[int]]
    """For each cache group, the start of its block table."""
    state_slot: int = 0
    """Of its recurrent state, if the model has one."""


@dataclass
class LogitsRequest:
    """What a step does with its logits besides sampling."""

    num_top: int = 0
    """How many of the likeliest tokens to report for each row."""
    prompt_rows: list[int] = field(default_factory=list)
    """The step's tokens at which to report the log-probabilities of `prompt_targets`."""
    prompt_targets: list[int] = field(default_factory=list)
    logit_biases: dict[int, dict[int, float]] = field(default_factory=dict)
    """By place in `sampled`, then by token."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Asks the ranks to append some of a step's activations to the files in a folder."""

    folder: str
    rows: list[int]
    """Of the step's tokens."""
    sampled: list[int]
    """The places in the step's `sampled` whose logits are kept."""
    layers: list[int] | None = None
    """Keep only what these layers' mixers take and give."""
    skips_other_layers: bool = False


@dataclass(frozen=True, kw_only=True)
class SchedulerOutput:
    tokens: Array
    """int32 [3 + cache groups, tokens]: ids, positions, req_indices, then each group's block.

    One array, so that it is one copy to the device. Spans of one token come first."""
    lengths: Array
    """Of each span."""
    sampled: Array
    """The spans that reach the end of their sequence, and get a next token."""
    new_requests: list[NewRequest] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    """Recurrent states to copy before the step, in order, as (source, destination) slots."""
    logits_request: LogitsRequest | None = None
    returns_logits: bool = False
    """Answer with every token's logits in place of samples."""
    trace: Trace | None = None
    awaits_masks: bool = False
    """Run the layers, and answer with nothing. The next message is this step's `with_masks`."""
    token_masks: Array | None = None
    """int32 [masks, 1 + words]: a req_index, then a bitmask of the tokens that it may draw."""

    def with_masks(self, token_masks: Array) -> "SchedulerOutput":
        """The second half of a step that awaits masks. It has no tokens, and gets the answer."""
        return SchedulerOutput(
            tokens=self.tokens[:, :0],
            lengths=self.lengths[:0],
            sampled=self.sampled[:0],
            token_masks=token_masks,
        )


@dataclass(frozen=True)
class Logprobs:
    """A token for each row, scored by the model itself: before any mask, bias or setting."""

    token_ids: Array
    logprobs: Array
    top_token_ids: Array | None = None
    """[rows, num_top], best first."""
    top_logprobs: Array | None = None


@dataclass(frozen=True)
class ModelOutput:
    """What the last pipeline stage answers to a step."""

    sampled: Logprobs | None = None
    prompt: Logprobs | None = None
    logits: Array | None = None
    """float32 [tokens, vocabulary]"""


@dataclass(frozen=True)
class WorkerInfo:
    pages: int
    """Of the KV cache. It is the same on every rank."""
    runs_ahead: bool
    """Whether it pays to send the next step before this one's tokens are back."""
    device: str
    memory_bytes: int
    """What torch holds on the GPU once the engine is loaded, the KV cache included."""
    measured_bytes: int = 0
    """All but the KV cache, at the largest step. 0 unless the cache was sized on a GPU."""


class Executor(Protocol):
    """The ranks of all replicas. Each replica answers its steps in order."""

    worker_info: WorkerInfo

    def submit(self, replica: int, step: SchedulerOutput) -> None: ...

    def collect(self) -> tuple[int, ModelOutput]:
        """A replica, and its oldest step's output."""

    def close(self) -> None: ...
