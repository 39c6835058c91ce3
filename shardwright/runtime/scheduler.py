"""In-flight batching for one replica: which tokens of which sequences make up the next step."""

import math
from array import array
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import xxhash

from shardwright.engines.manifest import Limits
from shardwright.kernels.operands import PAGE
from shardwright.runtime.block_pool import BlockPool
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.step import FROM_DEVICE, NewRequest, SchedulerOutput


@dataclass(eq=False, slots=True)
class Sequence:
    request: SamplingParams
    tokens: list[int]
    """The prompt, then the output as it comes back."""
    prompt_length: int
    final_length: int
    frequencies: tuple[float, ...]
    """Rope's, fixed for the whole request."""
    scored_singly: int | None = None
    """Set to get the prompt's logits in place of an output. Its last tokens go one at a time."""
    num_computed_tokens: int = 0
    num_in_flight: int = 0
    """Tokens that are being sampled."""
    req_index: int = -1
    pages: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)

    def hash_blocks(self, count: int) -> list[bytes]:
        """Each full page's hash of everything that its contents depend on."""
        names = self.block_hashes
        for start in range(len(names) * PAGE, count * PAGE, PAGE):
            before = names[-1] if names else array("d", self.frequencies).tobytes()
            names.append(
                xxhash.xxh3_128_digest(
                    before + array("i", self.tokens[start : start + PAGE]).tobytes()
                )
            )
        return names[:count]


class Scheduler:
    def __init__(self, limits: Limits, pages: int, stages: int) -> None:
        self.pool = BlockPool(pages)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self._limits, self._stages = limits, stages
        self._free_req_indices = list(range(limits.max_batch_size))[::-1]
        self._block_table = np.zeros((limits.max_batch_size, limits.sequence_pages), np.int32)

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def remove(self, sequence: Sequence) -> None:
        """Steps run in order, so its pages can go to the next one while it is still in flight."""
        if sequence in self.running:
            del self.running[sequence]
            self.pool.release(sequence.pages)
            self._free_req_indices.append(sequence.req_index)
            sequence.pages, sequence.num_computed_tokens = [], 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def next_step(self) -> tuple[SchedulerOutput, list[Sequence]] | None:
        """A step, and the sequences that its answer's rows belong to."""
        work: list[tuple[Sequence, int]] = []
        budget, queued = self._limits.max_batch_tokens, len(self.waiting)
        # Pipeline stages overlap only if no step takes every sequence.
        most = math.ceil(min(len(self), self._limits.max_batch_size) / self._stages)
        for sequence in list(self.running):
            if not budget or len(work) == most or sequence not in self.running:
                break
            count = min(self._ready(sequence), budget)
            if count and self._make_room(sequence, count):
                work.append((sequence, count))
                budget -= count
        new_requests, preempted = [], len(self.waiting) > queued
        while self.waiting and budget and len(work) < most and not preempted:
            sequence = self.waiting[0]
            if (admission := self._admit(sequence)) is None:
                break
            new_requests.append(admission)
            work.append((sequence, min(self._ready(sequence), budget)))
            budget -= work[-1][1]
        return self._step(work, new_requests) if work else None

    def _ready(self, sequence: Sequence) -> int:
        """How many of its tokens could run now."""
        known = len(sequence.tokens)
        if sequence.scored_singly is not None:
            left = known - sequence.num_computed_tokens
            return max(left - sequence.scored_singly, min(left, 1))
        if sequence.num_in_flight and self._stages > 1:  # the first stage has to be told the token
            return 0
        return (
            min(known + sequence.num_in_flight, sequence.final_length - 1)
            - sequence.num_computed_tokens
        )

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        """Give it pages, if need be by sending the youngest sequences back to wait."""
        while sequence.num_computed_tokens + count > len(sequence.pages) * PAGE:
            if self.pool.available:
                self._block_table[sequence.req_index, len(sequence.pages)] = page = self.pool.take()
                sequence.pages.append(page)
                continue
            youngest = next(reversed(self.running))
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            if youngest is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> NewRequest | None:
        if not self._free_req_indices or sequence.num_in_flight:
            return None
        known, request = len(sequence.tokens), sequence.request
        reusable = (known - 1) // PAGE if sequence.scored_singly is None else 0
        reused = self.pool.match_prefix(sequence.hash_blocks(reusable))
        needed = math.ceil(known / PAGE) - len(reused)
        if self.pool.available < needed + len(self.running):  # each may need a page soon
            self.pool.release(reused)
            return None
        self.running[self.waiting.popleft()] = None
        sequence.req_index, sequence.num_computed_tokens = (
            self._free_req_indices.pop(),
            len(reused) * PAGE,
        )
        sequence.pages = reused + [self.pool.take() for _ in range(needed)]
        self._block_table[sequence.req_index, : len(sequence.pages)] = sequence.pages
        seen = sequence.tokens if request.penalised else []
        prompt, output = seen[: sequence.prompt_length], seen[sequence.prompt_length :]
        return NewRequest(
            sequence.req_index,
            request,
            prompt,
            output,
            sequence.frequencies,
            reused,
        )

    def _step(
        self, work: list[tuple[Sequence, int]], new_requests: list[NewRequest]
    ) -> tuple[SchedulerOutput, list[Sequence]]:
        work.sort(key=lambda item: item[1] > 1)
        ids: list[int] = []
        spans, sampled, scoring = [], [], work[0][0].scored_singly is not None
        for number, (sequence, count) in enumerate(work):
            start, known = sequence.num_computed_tokens, len(sequence.tokens)
            ids += sequence.tokens[start : start + count] or [FROM_DEVICE]
            spans.append((count, start, sequence.req_index))
            sequence.num_computed_tokens = start + count
            if count > 1 or start % PAGE == 0:
                self._offer_pages(sequence, max(start - 1, 0), min(start + count, known))
            if start + count >= known and not scoring:
                sequence.num_in_flight += 1
                sampled.append(number)
        lengths, starts, req_indices = np.array(spans, np.int32).T
        positions = np.arange(len(ids)) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        req_indices = np.repeat(req_indices, lengths)
        tokens = np.array(
            [ids, positions, req_indices, self._block_table[req_indices, positions // PAGE]],
            np.int32,
        )
        step = SchedulerOutput(tokens, lengths, np.array(sampled, np.int64), new_requests, scoring)
        return step, [work[number][0] for number in sampled]

    def _offer_pages(self, sequence: Sequence, start: int, stop: int) -> None:
        names = sequence.hash_blocks(stop // PAGE)
        for index in range(start // PAGE, stop // PAGE):
            self.pool.name(sequence.pages[index], names[index])
