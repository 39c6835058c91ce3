"""Writing an answer of OpenAI's Responses API. A whole one is its stream's last event."""

import itertools
from collections.abc import AsyncIterator, Iterator

import msgspec

from shardwright.runtime.request import Completion
from shardwright.serving import logprobs
from shardwright.serving.engine_client import Call
from shardwright.serving.errors import ApiError
from shardwright.serving.protocol import Json, Question
from shardwright.serving.replies import Reply, event, new_id
from shardwright.tokenization.call_reader import MARKER
from shardwright.tokenization.reply_parser import Part, Text
from shardwright.tokenization.tokenizer import Tokenizer
from shardwright.tokenization.tools import ToolCall

Event = tuple[str, Json]
"""Its type, without the leading "response.", and its fields."""

_PART_TYPES = {"content": "output_text", "reasoning": "reasoning_text"}


class ResponseReply(Reply):
    id_prefix = "resp_"

    def __init__(self, question: Question, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(question, model, tokenizer)
        self._items: list[Json] = []
        self._open: Json | None = None  # the text part that is growing, in the last item
        self._logprobs: list[Json] = []  # of the tokens that no text has been sent for yet
        self._tokens: list[int] = []

    async def whole(self, call: Call) -> bytes:
        *_, (_, last) = [one async for one in self._events(call)]
        return msgspec.json.encode(last["response"])

    async def events(self, call: Call) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def encode(kind: str, fields: Json) -> bytes:
            head = {"type": f"response.{kind}", "sequence_number": next(numbers)}
            return f"event: response.{kind}\n".encode() + event(head | fields)

        try:
            async for one in self._events(call):
                yield encode(*one)
        except ApiError as error:
            self.error = error
            failure = {"code": "server_error", "message": str(error)}
            yield encode("failed", {"response": self._response("failed") | {"error": failure}})

    async def _events(self, call: Call) -> AsyncIterator[Event]:
        """Each must be encoded before the next is taken, since the items in it go on changing."""
        assert self.question.reply_format
        parser = self.question.reply_format.parser()
        for kind in ("created", "in_progress"):
            yield kind, {"response": self._response("in_progress")}
        async for _, piece in call.pieces():
            self._count(piece)
            self._note_tokens(piece)
            for part in parser.feed(piece.text, final=piece.finish_reason is not None):
                for one in self._add(part):
                    yield one
        status = "incomplete" if self.finish_reasons["length"] else "completed"
        for one in itertools.chain(
            () if self._items else self._begin("content"), self._end(status)
        ):
            yield one
        yield status, {"response": self._response(status) | {"usage": self._usage(call)}}

    def _note_tokens(self, piece: Completion) -> None:
        self._tokens += piece.token_ids
        if self.question.logprobs:
            self._logprobs += logprobs.for_chat(piece, self._tokenizer)

    def _add(self, part: Part) -> Iterator[Event]:
        if isinstance(part, ToolCall):
            yield from self._end("completed")
            yield from self._call(part)
            return
        if self._open is None or self._open["type"] != _PART_TYPES[part.kind]:
            yield from self._end("completed")
            yield from self._begin(part.kind)
        yield self._grow(part)

    def _begin(self, kind: str) -> Iterator[Event]:
        part: Json = {"type": _PART_TYPES[kind], "text": ""}
        item: Json
        if kind == "content":
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
            part |= {"annotations": [], "logprobs": []}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        yield self._add_item(item | {"content": []})
        self._items[-1]["content"].append(part)
        self._open = part
        yield "content_part.added", self._place(content_index=0, part=part)

    def _grow(self, text: Text) -> Event:
        assert self._open
        self._open["text"] += text.text
        fields = self._place(content_index=0, delta=text.text)
        if text.kind == "content":
            fields["logprobs"], self._logprobs = self._logprobs, []
            self._open["logprobs"] += fields["logprobs"]
        return f"{self._open['type']}.delta", fields

    def _end(self, status: str) -> Iterator[Event]:
        if part := self._open:
            self._open = None
            fields = self._place(content_index=0, text=part["text"])
            if "logprobs" in part:
                part["logprobs"] += self._logprobs
                fields["logprobs"], self._logprobs = part["logprobs"], []
            yield f"{part['type']}.done", fields
            yield "content_part.done", self._place(content_index=0, part=part)
            yield self._finish_item(status)

    def _call(self, call: ToolCall) -> Iterator[Event]:
        ids = {"id": new_id("fc_"), "call_id": new_id("call_")}
        yield self._add_item({"type": "function_call", "name": call.name, "arguments": ""} | ids)
        self._items[-1]["arguments"] = call.arguments
        yield "function_call_arguments.delta", self._place(delta=call.arguments)
        yield "function_call_arguments.done", self._place(**vars(call))
        yield self._finish_item("completed")

    def _add_item(self, item: Json) -> Event:
        self._items.append(item | {"status": "in_progress"})
        return "output_item.added", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _finish_item(self, status: str) -> Event:
        self._items[-1]["status"] = status
        return "output_item.done", {"output_index": len(self._items) - 1, "item": self._items[-1]}

    def _place(self, **fields: object) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1} | fields

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._items,
            "store": False,
            "usage": None,
            **self.question.repeated,
        }

    def _usage(self, call: Call) -> Json:
        prompt = self.question.prompt_tokens
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": call.cached_tokens[0],
                "cache_write_tokens": 0,
            },
            "output_tokens": self.generated,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": prompt + self.generated,
        }

    def _reasoning_tokens(self) -> int:
        """Those up to the token that closes the reasoning. With no such token, its text's."""
        format, tokenizer, first = self.question.reply_format, self._tokenizer, self._items[0]
        if not (format and format.reasoning and tokenizer and first["type"] == "reasoning"):
            return 0
        close = tokenizer.added_ids.get(MARKER.findall(format.reasoning.close)[0])
        if close is None:
            count = len(tokenizer.encode(first["content"][0]["text"], add_special_tokens=False))
            return min(count, self.generated)
        return self._tokens.index(close) + 1 if close in self._tokens else self.generated
