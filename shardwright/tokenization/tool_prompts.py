"""Putting tools, and a chat's earlier calls and results, in a form that its template writes out.

Templates differ in what they take, and some drop what they do not know without a word. So each is
tried once on a small chat, and what it leaves out is written into the messages as text.
"""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import msgspec

from shardwright.models.families.call_formats import HERMES, CallFormat, call_format_of
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import chat
from shardwright.tokenization.spec import TokenizerSpec
from shardwright.tokenization.tools import Tool

Json = dict[str, Any]


class _Function(msgspec.Struct):
    name: str
    arguments: str | Json = ""


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


@dataclass(frozen=True)
class ToolTemplate:
    """What a chat template does with tools."""

    format: CallFormat
    lists_tools: bool = False
    takes_calls: Literal["objects", "strings"] | None = None
    """The form of the arguments, if it writes a message's `tool_calls`."""
    takes_results: bool = False
    verbatim: bool = False
    """It writes any call, in a form that is not in our table. So a history goes to it as given."""

    def adapt(
        self, messages: Iterable[chat.Message], tools: Iterable[Tool]
    ) -> tuple[list[Json], Json]:
        """The messages and the variables to render it with."""
        adapted = list(map(chat.as_dict, messages)) if self.verbatim else self._history(messages)
        listed = list(map(_as_listed, tools))
        if not (listed and adapted):
            return adapted, {}
        if self.lists_tools:
            return adapted, {"tools": listed}
        example = write_calls(self.format, [("NAME", {"ARGUMENT": "VALUE"})])
        lines = [json.dumps(one["function"], ensure_ascii=False) for one in listed]
        about = "\n".join(["You can call these functions:", *lines, "To call one, write:", example])
        # Not in a system message of its own, which some templates refuse.
        first, content = adapted[0], adapted[0].get("content") or ""
        order = (content, about) if first.get("role") == "system" else (about, content)
        first["content"] = "\n\n".join(map(str, order))
        return adapted, {}

    def _history(self, messages: Iterable[chat.Message]) -> list[Json]:
        adapted: list[Json] = []
        earlier: dict[str | None, Json] = {}  # by the client's id: the keys for its result
        numbers, after_result = itertools.count(), False
        for given in messages:
            message = chat.as_dict(given)
            if reasoning := message.get("reasoning"):
                message.setdefault("reasoning_content", reasoning)
            if calls := _read_calls(message.pop("tool_calls", None)):
                for call in calls:
                    name, form, client_id = call.function.name, self.format.id_form, call.id
                    call.id = form.format(name=name, number=next(numbers)) if form else call.id
                    earlier[client_id] = {"tool_call_id": call.id, "name": name}
                self._add_calls(message, calls)
            is_result = message.get("role") == "tool"
            if is_result and not self.takes_results:
                text = f"<tool_response>\n{message.get('content', '')}\n</tool_response>"
                if after_result:  # the turns must alternate
                    text = f"{adapted.pop()['content']}\n{text}"
                message = {"role": "user", "content": text}
            elif is_result and isinstance(call_id := message.get("tool_call_id"), str):
                message |= earlier.get(call_id, {})
            adapted.append(message)
            after_result = is_result
        return adapted

    def _add_calls(self, message: Json, calls: list[_Call]) -> None:
        parsed = [(call.function.name, _arguments(call.function)) for call in calls]
        message.setdefault("content", "")
        if self.takes_calls is None:
            message["content"] = f"{message['content']}{write_calls(self.format, parsed)}"
            return
        for call, (_, arguments) in zip(calls, parsed, strict=True):
            as_text = self.takes_calls == "strings"
            call.function.arguments = _dumps(arguments) if as_text else arguments
        message["tool_calls"] = [{"type": "function", **msgspec.to_builtins(one)} for one in calls]
        if self.format.has_channels and message["content"]:  # its template has room for only one
            for key in ("reasoning", "reasoning_content"):
                message.pop(key, None)


def tool_template(spec: TokenizerSpec) -> ToolTemplate:
    template = chat.choose_template(spec.chat_templates, with_tools=True)
    return _try_template(template, tuple(spec.special_tokens.items()))


@lru_cache(8)
def _try_template(template: str, special_tokens: tuple[tuple[str, str], ...]) -> ToolTemplate:
    spec = TokenizerSpec(chat_templates={"default": template}, special_tokens=dict(special_tokens))
    call = {"id": "call00000", "function": {"name": "a_tool", "arguments": {"a": "an_argument"}}}
    messages: list[Json] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00000", "content": "a_result"},
    ]
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}

    def writes(text: str, candidate: ToolTemplate, count: int, listed: bool = True) -> bool:
        try:
            tools = [Tool("a_tool", "a", parameters)] if listed else []
            given = candidate.adapt(messages[:count], tools)
            return text in chat.render(spec, *given)
        except ShardwrightError:
            return False

    format = call_format_of(template)
    found = ToolTemplate(format or HERMES)
    if writes("a_tool", candidate := replace(found, lists_tools=True), 1):
        found = candidate
    forms = replace(found, takes_calls="objects"), replace(found, takes_calls="strings")
    taken = [candidate for candidate in forms if writes("an_argument", candidate, 2)]
    # One that writes a call without its arguments has chosen to.
    only_names = not taken and all(writes("a_tool", form, 2, listed=False) for form in forms)
    if format is None and (len(taken) == len(forms) or only_names):
        return replace(found, verbatim=True)
    found = taken[0] if taken else found
    # A template that knows no calls may write any role, but its model never saw this one.
    if (format or taken) and writes("a_result", candidate := replace(found, takes_results=True), 3):
        found = candidate
    return found


def write_calls(format: CallFormat, calls: list[tuple[str, Json]]) -> str:
    """As the model would. Formats with tags have templates that write their calls."""
    written = []
    for number, (name, arguments) in enumerate(calls):
        if format.name_close is None:
            body = _dumps({"name": name, format.arguments_key: arguments})
        else:
            head = format.name_form.format(name=name, number=number) + format.name_close
            body = head + _dumps(arguments)
        written.append(format.call_open + body + format.call_close)
    return format.section_open + format.separator.join(written) + format.section_close


def _as_listed(tool: Tool) -> Json:
    """Templates count on a description and on parameters."""
    parameters: Mapping[str, Any] = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _read_calls(given: object) -> list[_Call]:
    try:
        return msgspec.convert(given or [], list[_Call])
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"A message's tool_calls are not valid: {error}.") from None


def _arguments(function: _Function) -> Json:
    if isinstance(function.arguments, dict):
        return function.arguments
    where = f"The arguments of an earlier call to {function.name[:80]}"
    return files.parse_json(function.arguments.strip() or "{}", dict, where)


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
