"""An engine's replicas at work: a scheduler for each, and the steps that are in flight.

Everything here is in token ids. `Engine` adds the text.
"""

import math
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np

from shardwright.backends.registry import backend_of
from shardwright.engines.folder import open_manifest
from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.cache_manager import KVCacheManager
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.rope_schedule import RopeSchedule
from shardwright.runtime.scheduler import ScheduledStep, Scheduler, SchedulerStats
from shardwright.runtime.sequence import Sequence, TokenLogprobs, TokenOptions, checked_mask
from shardwright.runtime.step import Executor, Logprobs, ModelOutput
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError


def start_ranks(folder: Path, options: LoadOptions) -> tuple[Manifest, Executor]:
    """Check the engine's files and start its ranks. The manifest has the options' limits."""
    built = open_manifest(folder)
    manifest = options.apply(built)
    backend_of(built).check_limits(built.limits, manifest.limits)
    device = hardware.settle_device(options.device or manifest.target.device)
    options = replace(options, device=device)
    if manifest.parallel.world == 1:
        from shardwright.runtime.worker import LocalExecutor

        return manifest, LocalExecutor(folder, manifest, options)
    from shardwright.runtime.mpi_executor import MpiExecutor

    return manifest, MpiExecutor(folder, manifest.parallel, options)


class Replicas:
    @classmethod
    def start(cls, folder: Path, options: LoadOptions) -> Self:
        return cls(*start_ranks(folder, options))

    def __init__(self, manifest: Manifest, executor: Executor) -> None:
        self.manifest, self.worker_info = manifest, executor.worker_info
        config = CacheConfig.of(manifest)
        pages = self.worker_info.pages
        parallel = manifest.parallel
        self.max_seq_len = config.longest_sequence(pages)
        """Prompt plus answer. It is below the limit if the cache holds less."""
        self._executor, self._closed = executor, False
        on_host = self.worker_info.device == "cpu"
        ropes = RopeSchedule(manifest.spec.ropes, self.max_seq_len)
        self._schedulers = [
            Scheduler(KVCacheManager(config, pages, on_host), ropes, parallel.pp)
            for _ in range(parallel.dp)
        ]
        self._in_flight: list[deque[ScheduledStep]] = [deque() for _ in range(parallel.dp)]
        self._max_in_flight = max(parallel.pp, 2 if self.worker_info.runs_ahead else 1)

    def add(
        self,
        params: SamplingParams,
        tokens: list[int],
        options: TokenOptions | None = None,
        group: int | None = None,
    ) -> Sequence:
        """Queue a checked request whose prompt is `tokens`."""
        seed = secrets.randbits(63) if params.seed is None else params.seed % 2**63
        sequence = Sequence(
            params=replace(params, seed=seed),
            tokens=tokens,
            prompt_length=len(tokens),
            final_length=min(len(tokens) + params.max_tokens, self.max_seq_len),
            options=options,
            group=group,
        )
        if options:
            options.check(self.manifest.spec.vocab)
            if options.token_mask is not None:
                sequence.token_mask = checked_mask(options.token_mask, self.manifest.spec.vocab)
        min(self._schedulers, key=len).waiting.append(sequence)
        return sequence

    def set_token_mask(self, sequence: Sequence, token_mask: Array | None) -> None:
        """The tokens that may follow the one that `step` has just returned, and later ones.

        None lifts the mask for good.
        """
        if sequence.token_mask is None:  # its next token may be drawn already
            raise ShardwrightError("Only a request that began with a token mask can get another.")
        vocab = self.manifest.spec.vocab
        sequence.token_mask = None if token_mask is None else checked_mask(token_mask, vocab)

    def step(self) -> list[tuple[Sequence, int, float]]:
        """Keep the ranks busy and wait for one step.

        Returns each sequence that grew, with the token that now ends its `tokens` and that token's
        log-probability. The caller aborts a sequence that has finished.
        """
        if (finished := self._advance()) is None:
            return []
        step, output = finished
        if output.prompt:
            rows = iter(range(len(output.prompt.logprobs)))
            for sequence, count in step.scored:
                sequence.prompt_logprobs += [
                    TokenLogprobs(
                        float(output.prompt.logprobs[row]), _top(output.prompt, row, sequence)
                    )
                    for row in islice(rows, count)
                ]
        if output.sampled is None:
            return []
        if output.sampled.top_logprobs is not None:
            for row, sequence in enumerate(step.sampled):
                if top := _top(output.sampled, row, sequence):
                    sequence.top_logprobs.append(top)
        tokens, logprobs = output.sampled.token_ids.tolist(), output.sampled.logprobs.tolist()
        grown = list(zip(step.sampled, tokens, logprobs, strict=True))
        for sequence, token, _ in grown:
            sequence.num_in_flight -= 1
            sequence.tokens.append(token)
        return grown

    def abort(self, sequence: Sequence) -> None:
        for scheduler in self._schedulers:
            scheduler.remove(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """What a full cache does to a running sequence: it loses its blocks, and waits."""
        for scheduler in self._schedulers:
            if sequence in scheduler.running:
                scheduler.preempt(sequence)

    def logits(self, tokens: list[int], decoded: int) -> Iterator[Array]:
        """In blocks of up to MAX_LOGITS_TOKENS rows. The last `decoded` tokens run as decodes."""
        while any(self._in_flight):
            self.step()
        sequence = Sequence(
            params=SamplingParams(temperature=0, seed=0),
            tokens=tokens,
            prompt_length=len(tokens),
            final_length=len(tokens),
            logits_decodes=decoded,
        )
        self._schedulers[0].waiting.append(sequence)
        try:
            while finished := self._advance():
                _, output = finished
                assert output.logits is not None
                yield output.logits
        finally:
            self.abort(sequence)
            while any(self._in_flight) and not self._closed:
                self._advance()

    @property
    def free_pages(self) -> int:
        return sum(scheduler.cache.free_pages for scheduler in self._schedulers)

    @property
    def stats(self) -> SchedulerStats:
        each = (vars(scheduler.stats).values() for scheduler in self._schedulers)
        return SchedulerStats(*map(sum, zip(*each, strict=True)))

    @property
    def caveat(self) -> str | None:
        device = "cpu" if self.worker_info.device == "cpu" else "cuda"
        return backend_of(self.manifest).caveat(self.manifest.target, device)

    def close(self) -> None:
        self._closed = True
        self._executor.close()

    def _advance(self) -> tuple[ScheduledStep, ModelOutput] | None:
        """Submit all the steps that can go now, then wait for one. None if nothing is running."""
        if self._closed:
            raise ShardwrightError("The engine is closed. Load it again.")
        try:
            for replica in range(len(self._schedulers)):
                self._submit_steps(replica)
            while any(self._in_flight):
                replica, output = self._executor.collect()
                in_flight = self._in_flight[replica]
                if output.sampled or not in_flight[0].output.awaits_masks:  # else its first half
                    return in_flight.popleft(), output
        except BaseException:
            self.close()  # a step that is half done leaves the cache in no known state
            raise
        return None

    def _submit_steps(self, replica: int) -> None:
        """A step's layers run ahead even of its masks, which wait for the tokens before them."""
        in_flight, scheduler = self._in_flight[replica], self._schedulers[replica]
        while True:
            if in_flight and (last := in_flight[-1]).awaiting_masks:
                if any(sequence.num_in_flight > 1 for sequence in last.awaiting_masks):
                    return
                masks = _pack_masks(last.awaiting_masks, self.manifest.spec.vocab)
                self._executor.submit(replica, last.output.with_masks(masks))
                last.awaiting_masks = []
            if len(in_flight) >= self._max_in_flight or not (step := scheduler.schedule()):
                return
            self._executor.submit(replica, step.output)
            in_flight.append(step)


def _pack_masks(sequences: list[Sequence], vocab: int) -> Array:
    masks = {one.req_index: one.token_mask for one in sequences if one.token_mask is not None}
    packed = np.empty((len(masks), 1 + math.ceil(vocab / 32)), np.int32)
    for row, (req_index, mask) in zip(packed, masks.items(), strict=True):
        row[0], row[1:] = req_index, mask
    return packed


def _top(rows: Logprobs, row: int, sequence: Sequence) -> dict[int, float]:
    """As many as this sequence asked for: a step reports the most that any did."""
    if sequence.options is None or rows.top_token_ids is None or rows.top_logprobs is None:
        return {}
    wanted = row, slice(sequence.options.top_logprobs)
    return dict(
        zip(rows.top_token_ids[wanted].tolist(), rows.top_logprobs[wanted].tolist(), strict=True)
    )
