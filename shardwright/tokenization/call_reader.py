"""Reading one tool call from a reply's text, by the model's CallFormat."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn

import msgspec

from shardwright.models.families.call_formats import CALL_ID_MARKER, CallFormat, Tags
from shardwright.tokenization.grammars import Schema
from shardwright.tokenization.tools import NAME, Tool, ToolCall, has_string_rules

MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
"""What a vocabulary may have a token of its own for."""

_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}
_LONGEST_PYTHON_VALUE = 10_000


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# A number keeps its digits: as a float it could be rounded, or overflow.
_JSON = json.JSONDecoder(strict=False, parse_float=msgspec.Raw, parse_constant=_refuse_constant)


def pieces(form: str) -> list[str]:
    """Its markers, and the words between them."""
    return [word for part in MARKER.split(form) for word in part.split()]


def openings(format: CallFormat) -> list[str]:
    """The markers with which calls may begin."""
    return pieces(format.section_open + format.call_open)[:1] + list(format.other_openings)


@cache
def _loose(form: str) -> str:
    """A pattern for this text, with any whitespace before each piece."""
    return "".join(rf"\s*{re.escape(piece)}" for piece in pieces(form))


@cache
def filler(format: CallFormat) -> re.Pattern[str]:
    """What may stand before and between calls, and after the last."""
    rest = "".join(pieces(format.section_open)[1:])
    forms = [format.section_open, format.separator, format.section_close]
    forms += [opening + rest for opening in format.other_openings]
    return re.compile(rf"(?:{'|'.join(filter(None, map(_loose, forms))) or '(?!)'})*\s*")


@cache
def _head(format: CallFormat) -> re.Pattern[str]:
    if format.name_close is None:
        return re.compile(_loose(format.call_open))
    before, _, after = format.name_form.partition("{name}")
    number = re.escape(after).replace(re.escape("{number}"), r"\d+")
    name = rf"(?:{re.escape(before)})?(?P<name>{NAME}+){number}(?:{re.escape(CALL_ID_MARKER)}\w*)?"
    return re.compile(rf"{_loose(format.call_open)}\s*{name}{_loose(format.name_close)}")


def read_call(
    text: str, start: int, format: CallFormat, tools: Mapping[str, Tool], final: bool
) -> tuple[ToolCall, int] | None:
    """The call at `start` and its end. More text never changes a call that has been returned.

    With `final`, no more text will come, and a call in JSON may lack its closing marker.
    """
    if not (head := _head(format).match(text, start)):
        return None
    try:
        if format.name_close is None:
            name, arguments, end = _read_object(text, head.end())
        elif format.tags is None:
            name, (arguments, end) = head["name"], _read_json(text, head.end())
        elif format.tags.quote:
            name, (arguments, end) = head["name"], _read_braces(text, head.end(), format.tags.quote)
        else:
            name = head["name"]
            arguments, end = _read_tags(text, head.end(), format.tags, tools.get(name))
        encoded = msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    except (ValueError, RecursionError):
        return None
    if not isinstance(arguments, dict) or not (format.is_marked or name in tools):
        return None
    ending = _loose(format.call_close) + (r"|\s*\Z" if final and not format.tags else "")
    if not (close := re.compile(ending).match(text, end)):
        return None
    return ToolCall(name, encoded), close.end()


def _read_json(text: str, start: int) -> tuple[Any, int]:
    return _JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))


def _read_object(text: str, start: int) -> tuple[str, Any, int]:
    call, end = _read_json(text, start)
    name = call.get("name") if isinstance(call, dict) else None
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise ValueError("the call has no name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    return name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments, end


def _read_tags(text: str, start: int, tags: Tags, tool: Tool | None) -> tuple[dict[str, Any], int]:
    key = re.compile(rf"{_loose(tags.key_open)}([^<>\n]*){_loose(tags.key_close)}")
    close, arguments = tags.value_close.strip(), {}
    schemas = tool.arguments() if tool else {}
    while found := key.match(text, start):
        name, end = found[1].strip(), found.end()
        schema, _ = schemas.get(name, ({}, False))
        if schema.get("type") in ("array", "object"):
            with contextlib.suppress(ValueError):  # its strings may hold the closing tag
                _, end = _read_json(text, end)
        end = text.index(close, end)
        value = text[found.end() : end]
        if tags.value_close.startswith("\n"):
            value = value.removeprefix("\n").removesuffix("\n")
        arguments[name] = _typed(value, schema, tool)
        start = end + len(close)
    return arguments, start


def _typed(text: str, schema: Schema, tool: Tool | None) -> Any:
    """Tags do not say whether 12 is a number or a text. The function's schema does."""
    if tool and (found := tool.text_schema(schema)):
        string, nullable = found
        if nullable and text in ("null", "None"):
            return None
        if not (has_string_rules(string) and text.startswith('"')):
            return text
    try:
        return _JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return _python_value(text) if schema.get("type") in ("array", "object") else text


def _python_value(text: str) -> Any:
    """Some templates write a list or an object with `str`, and their models do likewise."""
    try:
        value = ast.literal_eval(text.strip()) if len(text) < _LONGEST_PYTHON_VALUE else text
        return _JSON.decode(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text


def _read_braces(text: str, start: int, quote: str) -> tuple[Any, int]:
    """An object with bare keys, and `quote` around its strings. JSON within it is read too."""
    mark = re.escape(quote)
    token = re.compile(
        rf'\s*(?:{mark}(?P<text>.*?){mark}|(?P<json>"(?:[^"\\]|\\.)*+"|[{{}}\[\],:])'
        r'|(?P<word>[^{}\[\],:"<]+)(?P<is_key>:)?)',
        re.DOTALL,
    )
    parts, depth = [], 0
    while found := token.match(text, start):
        start, word = found.end(), (found["word"] or "").strip()
        if found["text"] is not None:
            parts.append(json.dumps(found["text"]))
        elif found["is_key"]:
            parts.append(f"{json.dumps(word)}:")
        else:
            parts.append(found["json"] or _PYTHON_WORDS.get(word, word))
        depth += {"{": 1, "}": -1}.get(parts[-1], 0)
        if depth <= 0:
            return _JSON.decode("".join(parts)), start
    raise ValueError("the call is incomplete")
