"""Continuous batching for one replica: which tokens of which sequences make up the next step."""

import math
import time
from collections import Counter, deque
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
    awaiting_masks: list[Sequence] = field(default_factory=list)
    """Those of `sampled` whose token masks the ranks are still to be sent."""


@dataclass
class SchedulerStats:
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    """Since the start, like the two below."""
    prefix_queries: int = 0
    """Prompt tokens that were looked up in the prefix cache."""
    prefix_hits: int = 0


class Scheduler:
    def __init__(self, cache: KVCacheManager, ropes: RopeSchedule, pp: int) -> None:
        self.cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, None] = {}  # oldest first
        self._limits, self._ropes, self._pp = cache.limits, ropes, pp
        self._free_req_indices = list(range(cache.limits.max_batch_size))[::-1]
        self._group_sizes = Counter[int | None]()  # of the running sequences
        self._blocked: Sequence | None = None  # the last that the cache had no room for
        self._stats = SchedulerStats()

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def stats(self) -> SchedulerStats:
        self._stats.running, self._stats.waiting = len(self.running), len(self.waiting)
        return self._stats

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            del self.running[sequence]
            self._group_sizes[sequence.group] -= 1
            if not self._group_sizes[sequence.group]:
                del self._group_sizes[sequence.group]
            self.cache.free(sequence)
            self._free_req_indices.append(sequence.req_index)
            sequence.num_computed_tokens = 0
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> ScheduledStep | None:
        """Running sequences go first. Waiting ones get the rest of the token budget."""
        if self.waiting and self.running:
            self._share_the_batch()
        work: Work = []
        budget, queued = self._limits.max_batch_tokens, len(self.waiting)
        lender, lent = None, 0  # a long prefill's place in `work`, and the tokens that it offers
        # Pipeline stages overlap only if no step takes every sequence.
        max_spans = math.ceil(min(len(self), self._limits.max_batch_size) / self._pp)
        for sequence in list(self.running):
            if not budget or len(work) == max_spans or sequence not in self.running:
                break
            count = min(self._num_ready(sequence), budget)
            is_long = count > 1 and self._is_long(sequence)
            if is_long and lender is not None:
                continue
            if count and self._allocate(sequence, count):
                if is_long:
                    lender, lent = len(work), count // 2
                    count -= lent
                work.append((sequence, count))
                budget -= count
            elif sequence.rope_limit < len(sequence.tokens) < sequence.final_length:
                self.preempt(sequence)  # to be computed again with new frequencies
        new_requests = []
        preempted = len(self.waiting) > queued
        while self.waiting and budget and len(work) < max_spans and not preempted:
            waiting = self._next_waiting(only_short=lender is not None)
            if waiting is None or (new_request := self._admit(waiting)) is None:
                break
            count = min(self._num_ready(waiting), budget)
            allocated = self.cache.allocate(waiting, waiting.num_computed_tokens + count)
            assert allocated, "admission counts these blocks"
            new_requests.append(new_request)
            work.append((waiting, count))
            budget -= count
        if lender is not None:  # it takes back what no other sequence has used
            sequence, count = work[lender]
            work[lender] = sequence, count + min(lent, budget)
        return self._build_step(work, new_requests) if work else None

    def _is_long(self, sequence: Sequence) -> bool:
        """Whether its prefill would keep other groups waiting for more than a step."""
        left = len(sequence.tokens) - sequence.num_computed_tokens
        return sequence.group is not None and left > self._limits.max_batch_tokens

    def _next_waiting(self, only_short: bool = False) -> Sequence | None:
        """The first in the queue of those whose group has the fewest running."""
        best, fewest = None, math.inf
        for sequence in self.waiting:
            size = 0 if sequence.group is None else self._group_sizes.get(sequence.group, 0)
            if size < fewest and not (only_short and self._is_long(sequence)):
                best, fewest = sequence, size
                if not size:
                    break
        return best

    def _share_the_batch(self) -> None:
        """With no room for a small group's sequence, the largest group gives up its youngest."""
        blocked, self._blocked = self._blocked, None
        if self._free_req_indices and blocked is None:
            return
        ((largest, size),) = self._group_sizes.most_common(1)
        if largest is None or size < 2 or (waiting := self._next_waiting()) is None:
            return
        if self._group_sizes[waiting.group] + 1 < size:
            self.preempt(next(one for one in reversed(self.running) if one.group == largest))

    def _num_ready(self, sequence: Sequence) -> int:
        """How many of its tokens could run now."""
        known, computed = len(sequence.tokens), sequence.num_computed_tokens
        if sequence.snapshot_positions:
            return sequence.snapshot_positions[0] - computed
        if sequence.logits_decodes is not None:
            prefill = min(known - sequence.logits_decodes - computed, MAX_LOGITS_TOKENS)
            return max(prefill, min(known - computed, 1))
        # A sequence runs ahead of its last token, unless the first pipeline stage must be told it.
        if sequence.num_in_flight and self._pp > 1:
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
        self._stats.preemptions += 1

    def _admit(self, sequence: Sequence) -> NewRequest | None:
        if not self._free_req_indices or sequence.num_in_flight:
            return None
        if len(sequence.tokens) > sequence.rope_limit:
            sequence.frequencies, sequence.rope_limit = self._ropes.at(len(sequence.tokens))
            sequence.block_hashes = []
        # Each running sequence may soon need a page.
        if not self.cache.admit(sequence, self._free_req_indices[-1], len(self.running)):
            self._blocked = sequence
            return None
        self.waiting.remove(sequence)
        self.running[sequence] = None
        self._group_sizes[sequence.group] += 1
        if sequence.admitted_at is None:
            sequence.admitted_at = time.monotonic()
            sequence.num_cached_tokens = sequence.num_computed_tokens
            self._stats.prefix_queries += sequence.prompt_length
            self._stats.prefix_hits += sequence.num_cached_tokens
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
        masked = [one for one in sequences if one.token_mask is not None] if has_options else []
        output = SchedulerOutput(
            tokens=tokens,
            lengths=lengths,
            sampled=np.array(sampled, np.int64),
            new_requests=new_requests,
            state_copies=state_copies,
            returns_logits=returns_logits,
            logits_request=logits_request,
            awaits_masks=bool(masked),
        )
        return ScheduledStep(output, sequences, scored, masked)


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
    return (request if request != LogitsRequest() else None), scored
