"""A request's answer as it grows: its text, and the reason to stop."""

import math
from typing import cast

from shardwright.runtime.constraints import Constraint
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.request import Completion, Request
from shardwright.runtime.sequence import Sequence, TokenOptions
from shardwright.tokenization.detokenizer import Detokenizer
from shardwright.tokenization.stop_strings import StopStrings

NOT_FINITE = (
    "The model's logits are not finite. If it was built with model.dtype=float16, build it in its "
    "own dtype."
)


class Answer:
    """Its text grows with each token if it is streamed or has stop strings, and else at the end."""

    def __init__(
        self,
        sequence: Sequence,
        request: Request,
        prompts: Prompts,
        streamed: bool,
        constraint: Constraint | None,
    ) -> None:
        """`request` is one that `prompts` has admitted."""
        self.sequence = sequence
        self.streamed = streamed
        self.constraint = constraint
        self.completion = Completion(top_logprobs=[] if request.top_logprobs else None)
        self._max_tokens, self._min_tokens = request.max_tokens, request.min_tokens
        self._end_ids = prompts.end_ids(request)
        self._detokenizer: Detokenizer | None = None
        self._stops: StopStrings | None = None
        if prompts.tokenizer:
            special = prompts.tokenizer.special_tokens
            kept = request.kept_special_tokens if request.skip_special_tokens else special
            prompt = cast(list[int], request.prompt)
            self._detokenizer = Detokenizer(prompts.tokenizer, prompt, kept)
            if request.stops:
                self._stops = StopStrings(request.stops, prompts.tokenizer)
        self._decoded_tokens = 0
        self._sent_tokens = 0
        self._sent_text = 0

    def add(self, token: int, logprob: float) -> None:
        completion = self.completion
        if not math.isfinite(logprob):
            self.fail(NOT_FINITE)
            return
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        if self.sequence.options:
            self._add_scores(self.sequence.options)
        if token in self._end_ids or (self.constraint and self.constraint.accept(token)):
            completion.finish_reason = "stop"
        elif len(completion.token_ids) == self._max_tokens:
            completion.finish_reason = "length"
        if self._detokenizer and (completion.finish_reason or self._stops or self.streamed):
            self._decode(self._detokenizer)

    def fail(self, error: str) -> None:
        self.completion.finish_reason, self.completion.error = "error", error

    def take_delta(self) -> Completion:
        """What has been added since the last call. Text that may begin a stop string is held."""
        whole = self.completion
        text_end = len(whole.text)
        if self._stops and not whole.finish_reason:
            text_end -= self._stops.held(whole.text)
        delta = Completion(
            text=whole.text[self._sent_text : text_end],
            token_ids=whole.token_ids[self._sent_tokens :],
            logprobs=whole.logprobs[self._sent_tokens :],
            finish_reason=whole.finish_reason,
            error=whole.error,
        )
        if whole.top_logprobs is not None:
            delta.top_logprobs = whole.top_logprobs[self._sent_tokens :]
        if not self._sent_tokens:
            delta.prompt_logprobs = whole.prompt_logprobs
            delta.prompt_top_logprobs = whole.prompt_top_logprobs
        self._sent_tokens = len(whole.token_ids)
        self._sent_text = text_end
        return delta

    def _add_scores(self, options: TokenOptions) -> None:
        completion, sequence = self.completion, self.sequence
        if completion.top_logprobs is not None:
            completion.top_logprobs.append(sequence.top_logprobs[-1])
        if options.prompt_logprobs and completion.prompt_logprobs is None:
            completion.prompt_logprobs = [one.logprob for one in sequence.prompt_logprobs]
            if options.top_logprobs:
                completion.prompt_top_logprobs = [one.top for one in sequence.prompt_logprobs]

    def _decode(self, detokenizer: Detokenizer) -> None:
        completion = self.completion
        tokens = completion.token_ids[self._decoded_tokens :]
        self._decoded_tokens = len(completion.token_ids)
        searched = len(completion.text)
        # An end token is left out of the text, whether or not it is special.
        completion.text += detokenizer.add(token for token in tokens if token not in self._end_ids)
        if not (self._stops or completion.finish_reason):
            return
        text = completion.text + detokenizer.pending()
        start = self._stops.find(text, searched, tokens[-1]) if self._stops else None
        if start is not None and len(completion.token_ids) > self._min_tokens:
            completion.text = text[:start]
            completion.finish_reason = "stop"
        elif completion.finish_reason:
            completion.text = text
