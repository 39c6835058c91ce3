"""An engine's replicas at work: a scheduler for each, and the steps that are in flight.

Everything here is in token ids. `Engine` adds the text.
"""

import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from shardwright.backends.tensorrt.library import why_plans_cannot_run
from shardwright.engines.folder import open_manifest
from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.kernels.operands import PAGE
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.scheduler import Scheduler, Sequence
from shardwright.runtime.step import Executor, LoadOptions
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError


class Replicas:
    @classmethod
    def start(cls, folder: Path, options: LoadOptions) -> Self:
        """Check the engine's files and start its ranks."""
        manifest = options.apply(open_manifest(folder))
        device = hardware.settle_device(options.device or manifest.target.device)
        options = replace(options, device=device)
        if manifest.parallel.world == 1:
            from shardwright.runtime.worker import LocalExecutor

            return cls(manifest, LocalExecutor(folder, manifest, options))
        from shardwright.runtime.mpi_executor import MpiExecutor

        return cls(manifest, MpiExecutor(folder, manifest.parallel, options))

    def __init__(self, manifest: Manifest, executor: Executor) -> None:
        self.manifest, self.worker_info = manifest, executor.worker_info
        self.max_seq_len = min(manifest.limits.max_seq_len, (self.worker_info.pages - 1) * PAGE)
        """Prompt plus answer. It is below the limit if the cache holds less."""
        self._executor, self._closed = executor, False
        rope, parallel = manifest.spec.rope, manifest.parallel
        self._frequencies = lru_cache(256)(rope.frequencies if rope else lambda length: ())
        self._schedulers = [
            Scheduler(manifest.limits, self.worker_info.pages, parallel.pp)
            for _ in range(parallel.dp)
        ]
        self._in_flight: list[deque[list[Sequence]]] = [deque() for _ in range(parallel.dp)]
        self._depth = max(parallel.pp, 1 + self.worker_info.runs_ahead)

    def add(self, request: SamplingParams, tokens: list[int]) -> Sequence:
        """Queue a checked request whose prompt is `tokens`."""
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        final = min(len(tokens) + request.max_tokens, self.max_seq_len)
        sequence = Sequence(
            replace(request, seed=seed), tokens, len(tokens), final, self._frequencies(final)
        )
        min(self._schedulers, key=len).waiting.append(sequence)
        return sequence

    def step(self) -> list[tuple[Sequence, int, float]]:
        """Keep the ranks busy and wait for one step.

        Returns each sequence that grew, with the token that now ends its `tokens` and that token's
        log-probability. The caller aborts a sequence that has finished.
        """
        sequences, result = self._advance()
        sampled = []
        for sequence, (token, logprob) in zip(sequences, result.tolist(), strict=True):
            sequence.num_in_flight -= 1
            sequence.tokens.append(int(token))
            sampled.append((sequence, int(token), logprob))
        return sampled

    def abort(self, sequence: Sequence) -> None:
        for scheduler in self._schedulers:
            scheduler.remove(sequence)

    def logits(self, tokens: list[int], decoded: int) -> Iterator[Array]:
        while any(self._in_flight):
            self.step()
        length, scheduler = len(tokens), self._schedulers[0]
        sequence = Sequence(
            SamplingParams(temperature=0, seed=0),
            tokens,
            length,
            length,
            self._frequencies(length),
            decoded,
        )
        scheduler.waiting.append(sequence)
        try:
            while sequence.num_computed_tokens < length or any(self._in_flight):
                yield self._advance()[1]
        finally:
            scheduler.remove(sequence)
            while any(self._in_flight) and not self._closed:
                self._advance()

    @property
    def free_pages(self) -> int:
        return sum(scheduler.pool.available for scheduler in self._schedulers)

    @property
    def caveat(self) -> str | None:
        target, device = self.manifest.target, "cpu" if self.worker_info.device == "cpu" else "cuda"
        reason = target.backend == "tensorrt" and why_plans_cannot_run(target, device)
        return f"ONNX Runtime stands in for the TensorRT plans: {reason}." if reason else None

    def close(self) -> None:
        self._closed = True
        self._executor.close()

    def _advance(self) -> tuple[list[Sequence], Array]:
        if self._closed:
            raise ShardwrightError("The engine is closed. Load it again.")
        try:
            for replica, (scheduler, flying) in enumerate(
                zip(self._schedulers, self._in_flight, strict=True)
            ):
                while len(flying) < self._depth and (planned := scheduler.next_step()):
                    self._executor.submit(replica, planned[0])
                    flying.append(planned[1])
            if not any(self._in_flight):
                return [], np.empty((0, 2))
            replica, result = self._executor.collect()
        except BaseException:
            self.close()  # a step that is half done leaves the cache in no known state
            raise
        return self._in_flight[replica].popleft(), result.values
