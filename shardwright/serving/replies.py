"""Writing completions and chats as OpenAI does: whole, or as server-sent events."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import ClassVar, cast

import msgspec

from shardwright.runtime import chat
from shardwright.runtime.request import Completion
from shardwright.serving import logprobs
from shardwright.serving.engine_client import Call
from shardwright.serving.errors import ApiError
from shardwright.serving.protocol import Json, Question
from shardwright.tokenization.reply_parser import ReplyParser
from shardwright.tokenization.tokenizer import Tokenizer
from shardwright.tokenization.tools import ToolCall


class Reply(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        self.id = new_id(self.id_prefix)
        self.question = question
        self.generated = 0
        self.finish_reasons = Counter[str]()
        self.error: ApiError | None = None
        """What ended a stream, whose status was sent before."""
        self._model, self._tokenizer, self._created = model, tokenizer, int(time.time())

    @abstractmethod
    async def whole(self, call: Call) -> bytes: ...

    @abstractmethod
    def events(self, call: Call) -> AsyncIterator[bytes]: ...

    def _count(self, piece: Completion) -> None:
        self.generated += len(piece.token_ids)
        if piece.finish_reason:
            self.finish_reasons[piece.finish_reason] += 1


class _Choices(Reply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    async def whole(self, call: Call) -> bytes:
        choices = {}
        async for index, answer in call.pieces():
            choices[index] = msgspec.Raw(msgspec.json.encode(self._choice(index, answer)))
            await asyncio.sleep(0)  # one with log-probabilities takes a while
        body = {
            "choices": [choices[index] for index in sorted(choices)],
            "usage": self._usage(call),
        }
        return msgspec.json.encode(self._head(self.whole_object) | body)

    async def events(self, call: Call) -> AsyncIterator[bytes]:
        head = self._head(self.chunk_object)
        try:
            async for index, piece in call.pieces():
                yield event(head | {"choices": [self._choice(index, piece)]})
        except ApiError as error:
            self.error = error
            yield event(error.body)
            return
        if self.question.stream_usage:
            yield event(head | {"choices": [], "usage": self._usage(call)})
        yield b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, index: int, piece: Completion) -> Json:
        """A choice's keys that depend on the endpoint."""

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self._created, "model": self._model}

    def _choice(self, index: int, piece: Completion) -> Json:
        if self.question.scores_only:
            piece.text, piece.token_ids, piece.logprobs = "", [], []
            piece.finish_reason = "length"
        self._count(piece)
        return {
            "index": index,
            "token_ids": piece.token_ids,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            **self._content(index, piece),
        }

    def _usage(self, call: Call) -> Json:
        prompt = self.question.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.generated,
            "total_tokens": prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": sum(call.cached_tokens[:: self.question.n])},
        }


class CompletionReply(_Choices):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(question, model, tokenizer)
        self._offsets: dict[int, int] = {}  # of the choices that have begun

    def _content(self, index: int, piece: Completion) -> Json:
        question, echo = self.question, ""
        if index not in self._offsets:
            echo = question.echoes[index // question.n] if question.echoes else ""
            self._offsets[index] = len(echo)
        if not question.logprobs:
            return {"text": echo + piece.text}
        request = question.requests[index]
        scores = logprobs.CompletionLogprobs(self._tokenizer, bool(request.top_logprobs))
        if piece.prompt_logprobs is not None:  # nothing comes before the first token to predict it
            tops = piece.prompt_top_logprobs and [{}, *piece.prompt_top_logprobs]
            scores.add(cast(list[int], request.prompt), [None, *piece.prompt_logprobs], tops, 0)
        self._offsets[index] = scores.add(
            piece.token_ids, piece.logprobs, piece.top_logprobs, self._offsets[index]
        )
        return {"text": echo + piece.text, "logprobs": scores.columns}


class ChatReply(_Choices):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(question, model, tokenizer)
        self._parsers: dict[int, ReplyParser] = {}

    def _content(self, index: int, piece: Completion) -> Json:
        question = self.question
        message: Json = {}
        if index not in self._parsers:
            assert question.reply_format
            self._parsers[index] = question.reply_format.parser()
            message["role"] = "assistant"
        parser = self._parsers[index]
        earlier_calls = parser.num_calls
        reply = chat.Reply.of(parser.feed(piece.text, final=piece.finish_reason is not None))
        message["content"] = reply.content
        if reply.reasoning:  # clients know one name or the other
            message["reasoning"] = message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [
                _tool_call(call) | ({"index": number} if question.stream else {})
                for number, call in enumerate(reply.tool_calls, earlier_calls)
            ]
        content: Json = {"delta" if question.stream else "message": message}
        if piece.finish_reason == "stop" and parser.num_calls:
            content["finish_reason"] = "tool_calls"
        if question.logprobs:
            content["logprobs"] = {"content": logprobs.for_chat(piece, self._tokenizer)}
        return content


def _tool_call(call: ToolCall) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": vars(call)}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
