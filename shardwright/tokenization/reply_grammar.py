"""The grammar of a chat's reply: free reasoning, and then calls or an answer of a given format."""

import json
import re
from collections.abc import Mapping
from typing import Any

from shardwright.models.families.call_formats import Tags
from shardwright.tokenization.call_reader import MARKER, pieces
from shardwright.tokenization.grammars import Builder, Schema, literal
from shardwright.tokenization.reply_parser import ReplyFormat
from shardwright.tokenization.tools import NAME, Tool, has_string_rules

_TEXT = "/(?s:.*)/"
"""Any text. It matches no special token."""
_GAP = r"/\n{1,2}/?"


def reply_grammar(
    format: ReplyFormat,
    token_ids: Mapping[str, int],
    response_format: Mapping[str, Any] | None,
    must_call: bool,
    holds_calls: bool = False,
) -> str | None:
    """None if the model may write anything. `token_ids` has the markers that are one token.

    With `holds_calls` it may write any text, but a call that it begins must fit a tool's schema.
    """
    writer = _Writer(format, token_ids)
    answer = writer.builder.response_format(response_format)
    if must_call:
        body = writer.calls()
    elif answer:
        body = f"{writer.answer_open()} {answer}"
        body += f" | {writer.calls()}" if format.tools else ""
    elif holds_calls and format.tools:
        body = writer.text_or_calls()
    else:
        return None
    return writer.builder.build(f"{writer.reasoning()} ({body})")


class _Writer:
    def __init__(self, format: ReplyFormat, token_ids: Mapping[str, int]) -> None:
        self.builder = Builder()
        self._format, self._calls, self._token_ids = format, format.calls, token_ids

    def reasoning(self) -> str:
        format = self._format
        if format.reasoning is None or format.thinking == "over":
            return ""
        rest = self._text_then(format.reasoning.close)
        if self._calls.has_channels:
            return f"({self._form(format.reasoning.open)} {rest})?"
        if format.thinking == "begun":
            return f"{rest} {_GAP}"
        return f"({_GAP} {self._form(format.reasoning.open)} {rest} {_GAP})?"

    def answer_open(self) -> str:
        return "" if self._format.thinking == "over" else self._form(self._calls.answer_open)

    def calls(self, after_text: bool = False) -> str:
        calls, tools = self._calls, self._format.tools.values()
        one = self.builder.rule(" | ".join(map(self._call, tools)))
        opening = calls.section_open + calls.call_open
        rules = [self._text_then(opening) if after_text else self._form(opening), one]
        if calls.parallel and self._format.parallel:
            rules.append(f"({self._form(calls.separator + calls.call_open)} {one})*")
        return " ".join([*rules, self._form(calls.section_close)])

    def text_or_calls(self) -> str:
        if self._calls.has_channels:
            return f"{self.answer_open()} {_TEXT} | {self.calls()}"
        if not self._calls.is_marked:
            return rf"/\s*[^{{\s](?s:.*)/ | {self.calls()}"
        return f"{_TEXT} | {self.calls(after_text=True)}"

    def _call(self, tool: Tool) -> str:
        """From after `call_open`."""
        calls = self._calls
        if calls.name_close is None:
            head = literal(f'{{"name": "{tool.name}", "{calls.arguments_key}": ')
            arguments = self._json(tool.schema, tool)
            return f"{head} {arguments} {self._form('}' + calls.call_close)}"
        name, numbered, _ = calls.name_form.replace("{name}", tool.name).partition("{number}")
        if numbered:
            head = f"{literal(name)} /[0-9]{{1,4}}/ {self._form(calls.name_close)}"
        else:
            head = self._form(name + calls.name_close)  # a name has no marker in it
        arguments = self._tags(tool, calls.tags) if calls.tags else self._json(tool.schema, tool)
        return f"{head} {arguments} {self._form(calls.call_close)}"

    def _json(self, schema: Schema, tool: Tool) -> str:
        return self.builder.json(schema, lenient=not tool.strict)

    def _tags(self, tool: Tool, tags: Tags) -> str:
        """The arguments in the schema's order, built from the last one back."""
        first = later = '""'
        for key, (schema, required) in reversed(tool.arguments().items()):
            if tags.quote and not re.fullmatch(NAME, key):
                key = json.dumps(key)
            name = f"{self._form(tags.key_open)} {literal(key)} {self._form(tags.key_close)}"
            pair = self.builder.rule(f"{name} {self._value(schema, tool, tags)}")
            first = self.builder.rule(f"{pair} {later}" + ("" if required else f" | {first}"))
            more = f"({self._form(tags.separator)} {pair})" + ("" if required else "?")
            later = self.builder.rule(f"{more} {later}")
        return f'"{{" {first} "}}"' if tags.quote else first

    def _value(self, schema: Schema, tool: Tool, tags: Tags) -> str:
        """With its `value_close`."""
        close, quote = self._form(tags.value_close), self._form(tags.quote or "")
        string, nullable = tool.text_schema(schema) or (None, False)
        if string is None or has_string_rules(string):
            return f"{self._json(schema, tool)} {close}"
        choices = [string["const"]] if "const" in string else string.get("enum")
        if isinstance(choices, list):
            texts = [literal(choice) for choice in choices if isinstance(choice, str)]
            value = f"{quote} ({' | '.join(texts)}) {quote} {close}"
        else:
            value = f"{quote} {self._text_then(tags.quote or tags.value_close.lstrip())}"
        return f'({value} | "null" {close})' if nullable else value

    def _text_then(self, form: str) -> str:
        """Any text up to the first marker of `form`, and then `form`."""
        marker = pieces(form)[0]
        if marker in self._token_ids:
            return f"{_TEXT} {self._form(form)}"
        head = self.builder.rule(f"{_TEXT} {literal(marker)}", lazy=True)
        return f"{head} {self._form(form.removeprefix(marker))}"

    def _form(self, form: str) -> str:
        """Our own text, with each marker as its token if it has one."""
        expressions, text = [], ""
        for part in MARKER.split(form):
            if part in self._token_ids and MARKER.fullmatch(part):
                expressions += [literal(text)] if text else []
                expressions.append(f"<[{self._token_ids[part]}]>")
                text = ""
            else:
                text += part
        return " ".join(expressions + ([literal(text)] if text else []))
