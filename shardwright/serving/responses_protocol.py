"""Reading a request of OpenAI's Responses API, by turning it into a chat completion's."""

from dataclasses import replace
from typing import Any, Literal

import msgspec
from msgspec import Struct

from shardwright.runtime import json_requests
from shardwright.runtime.prompts import Prompts
from shardwright.serving import protocol
from shardwright.serving.protocol import Json, Question
from shardwright.system.errors import ShardwrightError

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_AS_IN_A_CHAT = (protocol.SAMPLING - {"max_tokens", "response_format"}) | {
    "chat_template_kwargs",
    "parallel_tool_calls",
    "stream",
    "stream_options",
    "structured_outputs",
}


class _Part(Struct):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Item(Struct, tag_field="type"):
    pass


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _FunctionOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[_Part]


class _Thought(_Item, tag="reasoning"):
    content: list[_Part] | None = None


class _Input(Struct):
    input: list[_Message | _FunctionCall | _FunctionOutput | _Thought]


class _Reasoning(Struct):
    effort: str | None = None


class _Text(Struct):
    format: Json | None = None


class _Body(Struct):
    input: str | list[Json]
    instructions: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    max_output_tokens: int | None = None
    include: list[str] = []
    metadata: Json = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    """A prompt that is too long is refused either way."""


def read_response(data: bytes, prompts: Prompts) -> Question:
    given = protocol.read_fields(data, {*_Body.__struct_fields__, *_AS_IN_A_CHAT, *_STATEFUL})
    if stateful := [name for name in _STATEFUL if name in given]:
        raise ShardwrightError(
            f"This server stores nothing, so {stateful[0]} cannot be used. Send the whole "
            "conversation in input."
        )
    body = json_requests.convert(given, _Body)
    fields = {name: value for name, value in given.items() if name in _AS_IN_A_CHAT} | {
        "messages": _messages(body),
        "tools": list(map(_nested, body.tools)),
        "tool_choice": _tool_choice(body.tool_choice),
        "response_format": _response_format(body.text.format),
        "reasoning_effort": body.reasoning.effort,
        "max_tokens": body.max_output_tokens,
        "logprobs": "message.output_text.logprobs" in body.include
        or bool(given.get("top_logprobs")),
    }
    question = protocol.chat_question(json_requests.given_fields(fields), prompts)
    sampling = question.requests[0].resolve()
    repeated = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": given.get("parallel_tool_calls", True),
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": sampling.temperature,
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": body.tool_choice,
        "tools": body.tools,
        "top_p": sampling.top_p,
    }
    return replace(question, repeated=repeated)


def _messages(body: _Body) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, which become one message."""
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    typed = {"input": [{"type": "message"} | item for item in given]}
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})

    def assistant(*later_keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in later_keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in json_requests.convert(typed, _Input).input:
        match item:
            case _Thought(content) if content:
                assistant("reasoning", "content", "tool_calls")["reasoning"] = _text(content)
            case _Message("assistant", content):
                assistant("content")["content"] = _text(content)
            case _Message("system" | "developer", content) if _is_only_system(messages):
                messages[0]["content"] += f"\n\n{_text(content)}"  # many templates take only one
            case _Message(role, content):
                messages.append({"role": role, "content": _text(content)})
            case _FunctionCall(call_id, name, arguments):
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                assistant().setdefault("tool_calls", []).append(call)
            case _FunctionOutput(call_id, output):
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _text(output)})
    return messages


def _is_only_system(messages: list[Json]) -> bool:
    return len(messages) == 1 and messages[0]["role"] in ("system", "developer")


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _nested(tool: Any) -> Any:
    """A chat has a function's fields one level down."""
    return {"type": tool.get("type"), "function": tool} if isinstance(tool, dict) else tool


def _tool_choice(choice: str | Json) -> Any:
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_nested, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _nested(choice)


def _response_format(format: Json | None) -> Json | None:
    if format and format.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": format}
    return format
