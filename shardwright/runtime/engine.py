"""`shardwright.Engine`: a built engine, ready to generate."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast, overload

from shardwright.formats.floats import Array
from shardwright.runtime.answers import Answer
from shardwright.runtime.chat import Chat, Reply, split_fields
from shardwright.runtime.constraints import Constraint, Constraints
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.replicas import Replicas
from shardwright.runtime.request import Completion, Request
from shardwright.runtime.scheduler import SchedulerStats
from shardwright.runtime.sequence import Sequence, TokenOptions
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.chat import Message

Prompt = str | list[int] | Request

# What `completions` holds, in batches. Finished answers wait behind an earlier one that is long.
_BATCHES_QUEUED = 2
_BATCHES_KEPT = 32


class Engine:
    """Use it from one thread at a time, and close it, or use it in a `with`, to end its ranks."""

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | None = None,
        max_seq_len: int | None = None,
        max_batch_size: int | None = None,
        kv_dtype: str | None = None,
        dp: int | None = None,
        cache_pages: int | None = None,
        resident: bool = True,
    ) -> Self:
        """Check the engine's files and start its ranks.

        `device`, the limits and `dp` override what it was built with. `cache_pages` replaces the
        size that the KV cache gets from the free memory. With `resident` off, one layer is in
        memory at a time.
        """
        options = LoadOptions(
            device=device,
            cache_pages=cache_pages,
            resident=resident,
            max_seq_len=max_seq_len,
            max_batch_size=max_batch_size,
            kv_dtype=kv_dtype,
            dp=dp,
        )
        replicas = Replicas.start(Path(path), options)
        try:
            return cls(Path(path), replicas)
        except BaseException:
            replicas.close()
            raise

    def __init__(self, folder: Path, replicas: Replicas) -> None:
        self.manifest = manifest = replicas.manifest
        self.worker_info = replicas.worker_info
        self.prompts = Prompts.of(folder, manifest).within(replicas.max_seq_len)
        self.tokenizer = self.prompts.tokenizer
        self.constraints = Constraints(self.prompts)
        self._replicas = replicas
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

    def completions(self, requests: Iterable[Request | ShardwrightError]) -> Iterator[Completion]:
        """Run the requests together, and yield each answer once those before it are finished.

        Requests are taken only as room opens, so there may be any number of them. An error in a
        request's place, such as that of a line which did not parse, is answered as a refusal.
        """
        batch = self.manifest.limits.max_batch_size * self.manifest.parallel.dp
        unread = iter(requests)
        running: list[Answer] = []
        in_order: deque[Completion] = deque()
        try:
            while True:
                running = [answer for answer in running if not answer.completion.finish_reason]
                room = min(
                    _BATCHES_QUEUED * batch - len(running), _BATCHES_KEPT * batch - len(in_order)
                )
                for request in islice(unread, room):
                    in_order.append(self._start(request, running))
                if not in_order:
                    return
                if not in_order[0].finish_reason:
                    self.step()
                while in_order and in_order[0].finish_reason:
                    yield in_order.popleft()
        finally:
            for answer in running:
                self.cancel(answer)

    def stream(self, prompt: Prompt, **settings: Any) -> Iterator[Completion]:
        """Yield the answer piece by piece. Leaving the loop early cancels the request."""
        answer = self.submit(_request(prompt, settings), streamed=True)
        try:
            finished = False
            while not finished:
                if answer.completion.finish_reason or answer in self.step():
                    yield (delta := answer.take_delta())
                    finished = delta.finish_reason is not None
        finally:
            self.cancel(answer)

    def chat(self, messages: Iterable[Message], **settings: Any) -> Reply:
        """The assistant's next turn. `settings` are fields of Chat, such as `tools`, or of Request.

        Its reasoning and tool calls come apart from the content, which `response_format` binds.
        """
        own, sampling = split_fields(settings)
        request, format = Chat(list(messages), **own).prepare(Request([], **sampling), self.prompts)
        completion = self.generate(request)
        return Reply.of(format.parser().feed(completion.text, final=True), completion)

    def chat_prompt(
        self,
        messages: Iterable[Message],
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[int]:
        """The tokens that ask for the assistant's next turn, by the model's chat template.

        `chat_template_kwargs` are the template's variables, such as `enable_thinking`. `settings`
        are other fields of Chat, such as `tools` and `reasoning_effort`.
        """
        variables = dict(chat_template_kwargs or {})
        chat = Chat(list(messages), chat_template_kwargs=variables, **settings)
        text, _ = chat.render(self.prompts)
        return self.prompts.encode(text, add_special_tokens=False)

    def submit(self, request: Request, streamed: bool = False) -> Answer:
        """Queue a request. Calls to `step` then fill in the answer."""
        request = self.prompts.admit(request)
        return self.enqueue(request, self.constraints.start(request), streamed)

    def enqueue(
        self,
        request: Request,
        constraint: Constraint | None,
        streamed: bool,
        group: int | None = None,
    ) -> Answer:
        """The end of `submit`, for a caller that admits and compiles requests on another thread."""
        options = TokenOptions.of(request, constraint.first_mask if constraint else None)
        tokens = list(cast(list[int], request.prompt))
        sequence = self._replicas.add(request.resolve(), tokens, options, group)
        self._answers[sequence] = Answer(sequence, request, self.prompts, streamed, constraint)
        return self._answers[sequence]

    def step(self) -> list[Answer]:
        """Keep the ranks busy and wait for one step. Returns the answers that grew."""
        grown, constrained = [], []
        for sequence, token, logprob in self._replicas.step():
            if answer := self._answers.get(sequence):
                answer.add(token, logprob)
                grown.append(answer)
                if answer.completion.finish_reason:
                    self.cancel(answer)
                elif answer.constraint:
                    constrained.append(answer)
        if constrained:
            self._update_masks(constrained)
        return grown

    def cancel(self, answer: Answer) -> None:
        """Stop working on a request, and free its share of the cache."""
        if self._answers.pop(answer.sequence, None):
            self._replicas.abort(answer.sequence)

    def logits(self, prompt: str | list[int], decoded: int = 0) -> Iterator[Array]:
        """The logits after each token of a prompt, as consecutive [tokens, vocabulary] blocks.

        The last `decoded` tokens go one at a time, as in generation. The engine must be idle.
        """
        if self._answers:
            raise ShardwrightError("logits() needs an engine with no request in progress.")
        yield from self._replicas.logits(self.prompts.tokens(prompt, room=0), decoded)

    @property
    def free_pages(self) -> int:
        return self._replicas.free_pages

    @property
    def stats(self) -> SchedulerStats:
        """Summed over the replicas."""
        return self._replicas.stats

    @property
    def caveat(self) -> str | None:
        """What a user should be told about how this engine runs here."""
        return self._replicas.caveat

    def close(self) -> None:
        self._replicas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _update_masks(self, answers: list[Answer]) -> None:
        """On a GPU, the layers of the step that needs these masks are running meanwhile."""
        constraints = [cast(Constraint, answer.constraint) for answer in answers]
        for answer, mask in zip(answers, self.constraints.masks(constraints), strict=True):
            if isinstance(mask, ShardwrightError):
                answer.fail(str(mask))
                self.cancel(answer)
                continue
            self._replicas.set_token_mask(answer.sequence, mask)
            if mask is None:
                answer.constraint = None

    def _start(self, request: Request | ShardwrightError, running: list[Answer]) -> Completion:
        """The completion that will grow, or a finished one for a request that is refused."""
        if isinstance(request, ShardwrightError):
            return Completion(finish_reason="error", error=str(request))
        try:
            running.append(self.submit(request))
        except ShardwrightError as error:
            return Completion(finish_reason="error", error=str(error))
        return running[-1].completion


def _request(prompt: Prompt, settings: Mapping[str, Any]) -> Request:
    if isinstance(prompt, int):
        raise ShardwrightError("Give token ids as [[1, 2, 3]] or as Request([1, 2, 3]).")
    return (
        replace(prompt, **settings) if isinstance(prompt, Request) else Request(prompt, **settings)
    )
