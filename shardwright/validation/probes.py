"""Requests that take an engine through what serving does, and the record of how each one ran.

They go through the real scheduler. A `Recorder` between it and the ranks asks for their traces.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path

from shardwright.engines.manifest import Manifest
from shardwright.kernels.operands import PAGE
from shardwright.runtime import probe_plan
from shardwright.runtime.load_options import MAX_LOGITS_TOKENS
from shardwright.runtime.probe_plan import ProbePlan
from shardwright.runtime.replicas import Replicas
from shardwright.runtime.request import SamplingParams
from shardwright.runtime.sequence import Sequence
from shardwright.runtime.step import (
    Executor,
    Frequencies,
    ModelOutput,
    NewRequest,
    SchedulerOutput,
    Trace,
)
from shardwright.validation.non_finite import not_finite

_GREEDY = SamplingParams(temperature=0)
# Each is so extreme that a sampler which ignores it draws what it cannot.
_SETTINGS = (
    SamplingParams(temperature=5.0),
    SamplingParams(temperature=5.0, top_k=4),
    SamplingParams(temperature=0, repetition_penalty=0.2, frequency_penalty=3.0),
    SamplingParams(temperature=1.5, top_p=0.3),
    SamplingParams(temperature=0.1),
    _GREEDY,
)
_REPEATING = SamplingParams(temperature=0, presence_penalty=-100.0)
_CHUNK = 48


@dataclass(eq=False)
class Run:
    """One stay of a request in the batch. A preempted request has another."""

    sequence: Sequence
    resumed: bool
    frequencies: Frequencies
    rope_length: int
    """The request's length when it got these frequencies."""
    rows: list["Row"] = field(default_factory=list)


@dataclass(frozen=True)
class Row:
    """One traced token."""

    index: int
    """Its row in the probe's files."""
    position: int
    span_start: int
    span_length: int
    step_tokens: int
    logits_index: int | None
    """Its row in the file of logits, if a token was sampled after it."""


@dataclass
class Probe:
    folder: Path
    layers: list[int] | None
    """Those whose mixers were traced, if not everything was."""
    runs: list[Run] = field(default_factory=list)
    logprobs: dict[Sequence, list[float]] = field(default_factory=dict)
    """Of the sampled tokens of each request that is watched."""
    num_rows: int = 0
    num_logits: int = 0


class Recorder:
    """An executor that has the watched requests traced, and notes where their rows are."""

    def __init__(self, ranks: Executor, probe: Probe, skips_other_layers: bool) -> None:
        self.worker_info = ranks.worker_info
        self._ranks, self._probe, self._skips = ranks, probe, skips_other_layers
        self._running: dict[int, Run | None] = {}

    def submit(self, replica: int, step: SchedulerOutput) -> None:
        probe, rows, sampled, first_row = self._probe, list[int](), list[int](), 0
        for new in step.new_requests:
            self._running[new.req_index] = self._admit(new)
        places = {span: place for place, span in enumerate(step.sampled.tolist())}
        for span, length in enumerate(step.lengths.tolist()):
            own = range(first_row, first_row := first_row + length)
            if (run := self._running.get(int(step.tokens[2, own.start]))) is None:
                continue
            positions = step.tokens[1, own.start : own.stop].tolist()
            for row, position in zip(own, positions, strict=True):
                logits_index = None
                if row == own[-1] and span in places:
                    logits_index = probe.num_logits + len(sampled)
                    sampled.append(places[span])
                index, tokens = probe.num_rows + len(rows), step.tokens.shape[1]
                run.rows.append(Row(index, position, positions[0], length, tokens, logits_index))
                rows.append(row)
        probe.num_rows += len(rows)
        probe.num_logits += len(sampled)
        trace = Trace(
            folder=str(probe.folder),
            rows=rows,
            sampled=sampled,
            layers=probe.layers,
            skips_other_layers=self._skips,
        )
        self._ranks.submit(replica, replace(step, trace=trace))

    def collect(self) -> tuple[int, ModelOutput]:
        return self._ranks.collect()

    def close(self) -> None:
        self._ranks.close()

    def _admit(self, new: NewRequest) -> Run | None:
        """Each request of a probe has a seed of its own."""
        watched = (one for one in self._probe.logprobs if one.params.seed == new.params.seed)
        if (sequence := next(watched, None)) is None:
            return None
        earlier = [run for run in self._probe.runs if run.sequence is sequence]
        kept = (run.rope_length for run in earlier if run.frequencies == new.frequencies)
        run = Run(sequence, bool(earlier), new.frequencies, next(kept, len(sequence.tokens)))
        self._probe.runs.append(run)
        return run


class _Session:
    """One probe's scheduler, whose prefix cache starts empty."""

    def __init__(
        self, manifest: Manifest, ranks: Executor, probe: Probe, step_tokens: int | None
    ) -> None:
        probe.folder.mkdir(parents=True)
        most = manifest.limits.max_batch_tokens
        limits = replace(manifest.limits, max_batch_tokens=min(step_tokens or most, most))
        # A CUDA graph runs all layers, so the others' caches must be filled there too.
        skips = probe.layers is not None and step_tokens is not None
        self.replicas = Replicas(replace(manifest, limits=limits), Recorder(ranks, probe, skips))
        self.probe, self._seeds = probe, 0
        self._unfinished: set[Sequence] = set()

    def add(
        self, prompt: list[int], tokens: int, params: SamplingParams = _GREEDY, watch: bool = True
    ) -> Sequence:
        """A prompt is cut to leave room for the answer, and the answer to what is left."""
        self._seeds += 1
        longest = self.replicas.max_seq_len
        prompt = prompt[: max(longest - tokens, longest // 2)]
        sequence = self.replicas.add(replace(params, max_tokens=tokens, seed=self._seeds), prompt)
        self._unfinished.add(sequence)
        if watch:
            self.probe.logprobs[sequence] = []
        return sequence

    def run_until(self, sequence: Sequence, tokens: int) -> None:
        while sequence in self._unfinished and len(self.probe.logprobs[sequence]) < tokens:
            self._step()

    def finish(self) -> Probe:
        while self._unfinished:
            self._step()
        return self.probe

    def _step(self) -> None:
        for sequence, _, logprob in self.replicas.step():
            if not math.isfinite(logprob):
                raise not_finite(self.replicas.manifest, self.probe.folder)
            self.probe.logprobs.get(sequence, []).append(logprob)
            if len(sequence.tokens) == sequence.final_length:
                self.replicas.abort(sequence)
                self._unfinished.remove(sequence)


def run_probes(
    manifest: Manifest,
    ranks: Executor,
    plan: ProbePlan,
    text: list[int],
    folder: Path,
    resident: bool,
) -> Iterator[Probe]:
    """`text` has the tokens that the prompts are cut from."""
    tokens = cycle(text)
    has_graphs = resident and ranks.worker_info.device != "cpu"

    def prompt(length: int) -> list[int]:
        return list(islice(tokens, length))

    def session(name: str, step: int | None = None, layers: list[int] | None = None) -> _Session:
        return _Session(manifest, ranks, Probe(folder / name, layers), step)

    # Prompts of unequal lengths start together, and finish so that each batch size has a step.
    batch, largest, watched = session("batch"), plan.batch_sizes[0], plan.watched
    longest = min(probe_plan.SHORT_PROMPT, manifest.limits.max_batch_tokens // largest)
    for request in range(largest):
        decodes = sum(request < size for size in plan.batch_sizes)
        params = _SETTINGS[bisect.bisect_left(watched, request) % len(_SETTINGS)]
        batch.add(prompt(longest - request % longest), 1 + decodes, params, request in watched)
    yield batch.finish()

    # A chunked prompt, then one that shares its first page and is preempted while it decodes.
    cache = session("cache", _CHUNK if resident else PAGE + _CHUNK)
    first = cache.add(shared := prompt(probe_plan.CHUNKED_PROMPT), 6 if resident else 4)
    cache.run_until(first, 1)
    second = cache.add(shared[:PAGE] + prompt(7), 5 if resident else 3, _REPEATING)
    cache.run_until(second, 2 if resident else 1)
    cache.replicas.preempt(second)
    yield cache.finish()

    if has_graphs:
        whole = session("whole")
        whole.add(prompt(probe_plan.WHOLE_PROMPT), 2)
        yield whole.finish()

    long = session("long", None if has_graphs else MAX_LOGITS_TOKENS, list(plan.long_layers))
    far = long.add(shared := prompt(max(plan.long_length - 5, 1)), 5)
    long.run_until(far, 5)
    # It differs in one token of its first page, so neither of its pages may come from the cache.
    stranger = shared[: 2 * PAGE + 1]
    middle = min(PAGE, len(stranger)) // 2
    stranger[middle] = (stranger[middle] + 1) % manifest.spec.vocab
    long.add(stranger, 1)
    yield long.finish()
