"""Writing answers as OpenAI does: whole, or as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from itertools import accumulate
from typing import Any, ClassVar

import msgspec

from shardwright.runtime.request import Completion
from shardwright.serving.engine_client import Call
from shardwright.serving.errors import ApiError
from shardwright.serving.protocol import Question
from shardwright.tokenization.tokenizer import Tokenizer

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        self._question, self._tokenizer, self._generated = question, tokenizer, 0
        self._begun: set[int] = set()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if question.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, call: Call) -> bytes:
        answers = {index: answer async for index, answer in call.pieces()}
        choices = [self._choice(index, answers[index]) for index in sorted(answers)]
        return msgspec.json.encode(self._head | {"choices": choices, "usage": self._usage()})

    async def events(self, call: Call) -> AsyncIterator[bytes]:
        try:
            async for index, piece in call.pieces():
                yield _event(self._head | {"choices": [self._choice(index, piece)]})
        except ApiError as error:
            yield _event(error.body)
            return
        if self._question.stream_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, index: int, text: str, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, index: int, tokens: list[str], logprobs: list[float]) -> Json: ...

    def _choice(self, index: int, piece: Completion) -> Json:
        first, logprobs = index not in self._begun, None
        self._begun.add(index)
        self._generated += len(piece.token_ids)
        if self._question.logprobs:
            logprobs = self._logprobs(
                index, list(map(self._spell, piece.token_ids)), piece.logprobs
            )
        return {
            "index": index,
            **self._content(index, piece.text, first),
            "token_ids": piece.token_ids,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }

    def _spell(self, token: int) -> str:
        """As it reads after another token: alone, it could lose its leading space."""
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode([token, token])[len(self._tokenizer.decode([token])) :]

    def _usage(self) -> Json:
        prompt = self._question.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(question, model, tokenizer)
        self._offsets = [0] * len(question.requests)

    def _content(self, index: int, text: str, first: bool) -> Json:
        return {"text": self._question.echoes[index] + text if first else text}

    def _logprobs(self, index: int, tokens: list[str], logprobs: list[float]) -> Json:
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "text_offset": offsets,
            "top_logprobs": None,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self._question.stream else "message": message}

    def _logprobs(self, index: int, tokens: list[str], logprobs: list[float]) -> Json:
        entries = [
            {
                "token": token,
                "logprob": logprob,
                "bytes": None if "\ufffd" in token else list(token.encode()),
                "top_logprobs": [],
            }
            for token, logprob in zip(tokens, logprobs, strict=True)
        ]
        return {"content": entries}


def _event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
