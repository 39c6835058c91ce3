"""Continuous batching for one replica: which tokens of which sequences make up the next step."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from shardwright.kernels.operands import PAGE
from shardwright.runtime.cache_manager import KVCacheManager
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.runtime.rope_schedule import RopeSchedule
from shardwright.runtime.sequence import Sequence
from shardwright.runtime.step import FROM_DEVICE, LogitsRequest, NewRequest, SchedulerOutput

Work = list[tuple[Sequence, int]]
"""A step's spans: each sequence, and how many of its tokens run."""


@dataclass(slots=True)
class ScheduledStep:
    """A step, and the sequences that the rows of its ModelOutput belong to."""

    output: SchedulerOutput
    sampled: list[Sequence]
    scored: Work = field(default_factory=list)
    """Whose prompt log-probabilities come back, and how many."""


class Scheduler:
    def __init__(self, cache: KVCacheManager, ropes: RopeSchedule, pp: int) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self._limits, self._ropes, self._pp = cache.limits, ropes, pp
        self._free_req_indices = list(range(cache.limits.max_batch_size))[::-1]

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self.cache.free(sequence)
            self._free_req_indices.append(sequence.req_index)
            sequence.num_computed_tokens = 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> ScheduledStep | None:
        """Running sequences go first. Waiting ones get the rest of the token budget."""
        work: Work = []
        budget, queued = self._limits.max_batch_tokens, len(self.waiting)
        # Pipeline stages overlap only if no step takes every sequence.
        max_spans = math.ceil(min(len(self), self._limits.max_batch_size) / self._pp)
        for sequence in list(self.running):
            if not budget or len(work) == max_spans or sequence not in self.running:
                break
            count = min(self._num_ready(sequence), budget)
            if count and self._allocate(sequence, count):
                work.append((sequence, count))
                budget -= count
            elif sequence.rope_limit < len(sequence.tokens) < sequence.final_length:
                self.preempt(sequence)  # to be computed again with new frequencies
        new_requests = []
        preempted = len(self.waiting) > queued
        while self.waiting and budget and len(work) < max_spans and not preempted:
            sequence = self.waiting[0]
            if (new_request := self._admit(sequence)) is None:
                break
            count = min(self._num_ready(sequence), budget)
            allocated = self.cache.allocate(sequence, sequence.num_computed_tokens + count)
            assert allocated, "admission counts these blocks"
            new_requests.append(new_request)
            work.append((sequence, count))
            budget -= count
        return self._build_step(work, new_requests) if work else None

    def _num_ready(self, sequence: Sequence) -> int:
        """How many of its tokens could run now."""
        known, computed = len(sequence.tokens), sequence.num_computed_tokens
        if sequence.snapshot_positions:
            return sequence.snapshot_positions[0] - computed
        if sequence.logits_decodes is not None:
            prefill = min(known - sequence.logits_decodes - computed, MAX_LOGITS_TOKENS)
            return max(prefill, min(known - computed, 1))
        # A sequence runs ahead of its last token, unless the host must see that token first: to
        # tell the first pipeline stage, or to make the next mask.
        if sequence.num_in_flight and (self._pp > 1 or sequence.token_mask is not None):
            return 0
        stop = min(known + sequence.num_in_flight, sequence.final_length - 1, sequence.rope_limit)
        return stop - computed

    def _allocate(self, sequence: Sequence, count: int) -> bool:
        """Give it blocks, if need be by preempting the youngest sequences, itself included."""
        stop = sequence.num_computed_tokens + count
        while stop > sequence.num_allocated_tokens and not self.cache.allocate(sequence, stop):
            youngest = next(reversed(self.running))
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def _admit(self, sequence: Sequence) -> NewRequest | None:
        if not self._free_req_indices or sequence.num_in_flight:
            return None
        if len(sequence.tokens) > sequence.rope_limit:
            sequence.frequencies, sequence.rope_limit = self._ropes.at(len(sequence.tokens))
            sequence.block_hashes = []
        # Each running sequence may soon need a page.
        if not self.cache.admit(sequence, self._free_req_indices[-1], len(self.running)):
            return None
        self.running[self.waiting.popleft()] = None
        seen = sequence.tokens if sequence.params.penalised else []
        return NewRequest(
            req_index=self._free_req_indices.pop(),
            params=sequence.params,
            prompt=seen[: sequence.prompt_length],
            output=seen[sequence.prompt_length :],
            frequencies=sequence.frequencies,
            cached_blocks=[blocks.copy() for blocks in sequence.blocks],
            state_slot=sequence.state_slot,
        )

    def _build_step(self, work: Work, new_requests: list[NewRequest]) -> ScheduledStep:
        work.sort(key=lambda span: span[1] > 1)
        returns_logits = work[0][0].logits_decodes is not None
        # Taken before the commits below, whose snapshots are of the states after this step.
        state_copies = self.cache.states.take_copies() if self.cache.states else []
        ids: list[int] = []
        spans, sampled, has_options = [], [], False
        for number, (sequence, count) in enumerate(work):
            start = sequence.num_computed_tokens
            ids += sequence.tokens[start : start + count] or [FROM_DEVICE]
            spans.append((count, start, sequence.req_index))
            sequence.num_computed_tokens = start + count
            if count > 1 or start % PAGE == 0 or sequence.snapshot_positions:
                self.cache.commit(sequence)
            if start + count >= len(sequence.tokens) and not returns_logits:
                sequence.num_in_flight += 1
                sampled.append(number)
            if sequence.options is not None:
                has_options = True
        lengths, starts, req_indices = np.array(spans, np.int32).T
        positions = np.arange(len(ids)) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        req_indices = np.repeat(req_indices, lengths)
        tokens = np.empty((3 + len(self.cache.block_table), len(ids)), np.int32)
        tokens[0], tokens[1], tokens[2] = ids, positions, req_indices
        tokens[3:] = self.cache.block_table[:, req_indices, positions // PAGE]
        sequences = [work[number][0] for number in sampled]
        logits_request, scored = _logits_request(work, sequences) if has_options else (None, [])
        output = SchedulerOutput(
            tokens=tokens,
            lengths=lengths,
            sampled=np.array(sampled, np.int64),
            new_requests=new_requests,
            state_copies=state_copies,
            returns_logits=returns_logits,
            logits_request=logits_request,
        )
        return ScheduledStep(output, sequences, scored)


def _logits_request(work: Work, sampled: list[Sequence]) -> tuple[LogitsRequest | None, Work]:
    """What the sequences' TokenOptions ask of this step, and whose prompts it scores."""
    request, scored, end_row = LogitsRequest(), [], 0
    for sequence, count in work:
        end_row += count
        stop = sequence.num_computed_tokens
        positions = range(sequence.unscored.start, min(sequence.unscored.stop, stop))
        if sequence.options and positions:
            request.prompt_rows += [end_row - stop + position for position in positions]
            request.prompt_targets += sequence.tokens[positions.start + 1 : positions.stop + 1]
            request.num_top = max(request.num_top, sequence.options.top_logprobs)
            sequence.num_scored_tokens = positions.stop
            scored.append((sequence, len(positions)))
    for row, sequence in enumerate(sampled):
        if sequence.options is None:
            continue
        request.num_top = max(request.num_top, sequence.options.top_logprobs)
        if sequence.options.logit_bias:
            request.logit_biases[row] = dict(sequence.options.logit_bias)
        if sequence.token_mask is not None:
            request.token_masks[row] = sequence.token_mask
    return (request if request != LogitsRequest() else None), scored
