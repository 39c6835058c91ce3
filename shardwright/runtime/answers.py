"""A request's answer as it grows: its text, and the reason to stop."""

import math
from collections.abc import Set

from shardwright.runtime.request import Completion
from shardwright.runtime.scheduler import Sequence
from shardwright.tokenization.tokenizer import Tokenizer

_CONTEXT = 4  # tokens before the new ones, which decide such things as a leading space


class Answer:
    def __init__(
        self, sequence: Sequence, tokenizer: Tokenizer | None, end_ids: Set[int], streamed: bool
    ) -> None:
        self.sequence, self.streamed = sequence, streamed
        self.completion = Completion()
        self._tokenizer, self._stops = tokenizer, sequence.request.stops
        self._end_ids = frozenset() if sequence.request.ignore_eos else end_ids
        self._context, self._decoded = (
            max(sequence.prompt_length - _CONTEXT, 0),
            sequence.prompt_length,
        )
        self._sent_tokens = self._sent_text = 0

    def add(self, token: int, logprob: float) -> None:
        completion, tokens = self.completion, self.sequence.tokens
        if not math.isfinite(logprob):
            completion.finish_reason = "error"
            completion.error = (
                "The model's logits are not finite. If it was built with model.dtype=float16, "
                "build it in its own dtype."
            )
            return
        completion.token_ids.append(token)
        completion.logprobs.append(logprob)
        ended = token in self._end_ids
        if ended or len(tokens) == self.sequence.final_length:
            completion.finish_reason = "stop" if ended else "length"
        if completion.finish_reason or self._stops or self.streamed:
            self._decode(len(tokens) - ended)

    def take_news(self) -> Completion:
        """What has been added since the last call. Text that may begin a stop string is held."""
        whole = self.completion
        text_end = len(whole.text) - (0 if whole.finish_reason else self._held())
        news = Completion(
            whole.text[self._sent_text : text_end],
            whole.token_ids[self._sent_tokens :],
            whole.logprobs[self._sent_tokens :],
            whole.finish_reason,
            whole.error,
        )
        self._sent_tokens, self._sent_text = len(whole.token_ids), text_end
        return news

    def _decode(self, end: int) -> None:
        if self._tokenizer is None:
            return
        completion, tokens = self.completion, self.sequence.tokens
        before = self._tokenizer.decode(tokens[self._context : self._decoded])
        text = self._tokenizer.decode(tokens[self._context : end])[len(before) :]
        # Half a character waits for its other half, but the text before it may already stop.
        unfinished = text.endswith("\ufffd") and not completion.finish_reason
        grown, known = completion.text + text, len(completion.text)
        found = [grown.find(stop, max(known - len(stop), 0)) for stop in self._stops]
        if hits := [index for index in found if index >= 0]:
            completion.text, completion.finish_reason = grown[: min(hits)], "stop"
        elif text and not unfinished:
            completion.text, self._context, self._decoded = grown, self._decoded, end

    def _held(self) -> int:
        text = self.completion.text
        sizes = (
            n
            for stop in self._stops
            for n in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:n])
        )
        return max(sizes, default=0)
