"""`shardwright.Engine`: a built engine, ready to generate."""

import os
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from shardwright.backends.tensorrt.library import why_plans_cannot_run
from shardwright.engines.folder import open_manifest
from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.kernels.operands import PAGE
from shardwright.runtime.answers import Answer
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import Completion, Request
from shardwright.runtime.scheduler import Scheduler, Sequence
from shardwright.runtime.step import Executor, LoadOptions
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError

Prompt = str | list[int] | Request


class Engine:
    """Use it from one thread at a time, and close it, or use it in a `with`, to end its ranks."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        cache_pages: int | None = None,
        resident: bool = True,
    ) -> Self:
        """Check the engine's files and start its ranks.

        `device` overrides the one that it was built with. `cache_pages` replaces the size that the
        KV cache gets from the free memory. With `resident` off, one layer is in memory at a time.
        """
        folder = Path(path)
        manifest = open_manifest(folder)
        options = LoadOptions(
            hardware.settle_device(device or manifest.target.device), cache_pages, resident
        )
        if manifest.parallel.world == 1:
            from shardwright.runtime.worker import LocalExecutor

            return cls(folder, manifest, LocalExecutor(folder, manifest, options))
        from shardwright.runtime.mpi_executor import MpiExecutor

        return cls(folder, manifest, MpiExecutor(folder, manifest.parallel, options))

    def __init__(self, folder: Path, manifest: Manifest, executor: Executor) -> None:
        self.manifest, self.worker_info = manifest, executor.worker_info
        self.prompts = Prompts.of(folder, manifest).within((self.worker_info.pages - 1) * PAGE)
        self.tokenizer = self.prompts.tokenizer
        self._executor, self._closed = executor, False
        self._end_ids = {
            *manifest.tokenizer.end_ids,
            *(self.tokenizer.end_ids if self.tokenizer else ()),
        }
        rope, parallel = manifest.spec.rope, manifest.parallel
        self._frequencies = lru_cache(256)(rope.frequencies if rope else lambda length: ())
        self._schedulers = [
            Scheduler(manifest.limits, self.worker_info.pages, parallel.pp)
            for _ in range(parallel.dp)
        ]
        self._in_flight: list[deque[list[Sequence]]] = [deque() for _ in range(parallel.dp)]
        self._depth = max(parallel.pp, 1 + self.worker_info.runs_ahead)
        self._answers: dict[Sequence, Answer] = {}

    @overload
    def generate(self, prompts: str | Request, **settings: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]: ...
    def generate(
        self, prompts: str | Request | Iterable[Prompt], **settings: Any
    ) -> Completion | list[Completion]:
        """Answer one prompt, or many at once and in order. `settings` are fields of Request.

        One prompt that is refused raises. One among many gets the finish reason "error".
        """
        if isinstance(prompts, str | Request):
            (completion,) = self.generate([prompts], **settings)
            if completion.error:
                raise ShardwrightError(completion.error)
            return completion
        return list(self.completions(_request(prompt, settings) for prompt in prompts))

    def completions(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Run the requests together, and yield each answer once those before it are finished."""
        answers: list[Answer | Completion] = []
        try:
            for request in requests:
                try:
                    answers.append(self.submit(request))
                except ShardwrightError as error:
                    answers.append(Completion(finish_reason="error", error=str(error)))
            for answer in answers:
                completion = answer.completion if isinstance(answer, Answer) else answer
                while not completion.finish_reason:
                    self.step()
                yield completion
        finally:
            for answer in answers:
                if isinstance(answer, Answer):
                    self.cancel(answer)

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[Completion]:
        """Yield the answer piece by piece. Leaving the loop early cancels the request."""
        answer = self.submit(_request(prompt, settings), streamed=True)
        try:
            finished = False
            while not finished:
                if answer.completion.finish_reason or answer in self.step():
                    yield (news := answer.take_news())
                    finished = news.finish_reason is not None
        finally:
            self.cancel(answer)

    def chat_prompt(self, messages: Iterable[Mapping[str, Any]]) -> list[int]:
        """The tokens that ask for the assistant's next turn, by the model's chat template."""
        return self.prompts.chat(messages)

    def submit(self, request: Request, streamed: bool = False) -> Answer:
        """Queue a request. Calls to `step` then fill in the answer."""
        tokens = self.prompts.admit(request)
        seed = secrets.randbits(63) if request.seed is None else request.seed % 2**63
        final = min(len(tokens) + request.max_tokens, self.prompts.longest)
        sequence = Sequence(
            replace(request, seed=seed), tokens, len(tokens), final, self._frequencies(final)
        )
        min(self._schedulers, key=len).waiting.append(sequence)
        answer = self._answers[sequence] = Answer(sequence, self.tokenizer, self._end_ids, streamed)
        return answer

    def step(self) -> list[Answer]:
        """Keep the ranks busy and wait for one step. Returns the answers that grew."""
        sequences, result = self._advance()
        grown = []
        for sequence, (token, logprob) in zip(sequences, result.tolist(), strict=True):
            sequence.awaited -= 1
            if answer := self._answers.get(sequence):
                answer.add(int(token), logprob)
                grown.append(answer)
                if answer.completion.finish_reason:
                    self.cancel(answer)
        return grown

    def cancel(self, answer: Answer) -> None:
        """Stop working on a request, and free its share of the cache."""
        if self._answers.pop(answer.sequence, None):
            for scheduler in self._schedulers:
                scheduler.remove(answer.sequence)

    def logits(self, prompt: str | list[int], decoded: int = 0) -> Iterator[Array]:
        """The logits after each token of a prompt, as consecutive [tokens, vocabulary] blocks.

        The last `decoded` tokens go one at a time, as in generation. The engine must be idle.
        """
        if self._answers:
            raise ShardwrightError("logits() needs an engine with no request in progress.")
        while any(self._in_flight):
            self.step()
        tokens = self.prompts.tokens(prompt, room=0)
        length, scheduler = len(tokens), self._schedulers[0]
        sequence = Sequence(
            Request([], temperature=0, seed=0),
            tokens,
            length,
            length,
            self._frequencies(length),
            decoded,
        )
        scheduler.waiting.append(sequence)
        try:
            while sequence.scheduled < length or any(self._in_flight):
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
        """What a user should be told about how this engine runs here."""
        target, device = self.manifest.target, "cpu" if self.worker_info.device == "cpu" else "cuda"
        reason = target.backend == "tensorrt" and why_plans_cannot_run(target, device)
        return f"ONNX Runtime stands in for the TensorRT plans: {reason}." if reason else None

    def close(self) -> None:
        self._closed = True
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        return self._in_flight[replica].popleft(), result


def _request(prompt: Prompt, settings: Mapping[str, Any]) -> Request:
    if isinstance(prompt, int):
        raise ShardwrightError("Give token ids as [[1, 2, 3]] or as Request([1, 2, 3]).")
    return (
        replace(prompt, **settings) if isinstance(prompt, Request) else Request(prompt, **settings)
    )
