"""Grammars for structured output, in llguidance's form.

A user's schema, regular expression or choices are a grammar of their own, which ours refer to by a
name that we make. So nothing that a user writes is read as one of our rules.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from shardwright.system.errors import ShardwrightError

Schema = dict[str, Any]

MAX_BYTES = 100_000
"""Of a schema, a regular expression or a list of choices, as JSON."""
MAX_DEPTH = 32
"""Of a schema's JSON objects and arrays."""
LIMITS = LLParserLimits(verbose_errors=False)
"""llguidance's own bound the work for one grammar, and for one mask."""

_MAX_GRAMMAR_BYTES = 10 * MAX_BYTES
# With free whitespace, a model can write blanks until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LENIENT_OPTIONS = {"lenient": True, "coerce_one_of": True}


class _Format(msgspec.Struct, tag_field="type"):
    pass


class _Text(_Format, tag="text"):
    pass


class _JsonObject(_Format, tag="json_object"):
    pass


class _NamedSchema(msgspec.Struct):
    schema: Schema


class _JsonSchema(_Format, tag="json_schema"):
    json_schema: _NamedSchema


class _Regex(_Format, tag="regex"):
    regex: str


class _Choice(_Format, tag="choice"):
    choice: list[str]


class Builder:
    """Rules in llguidance's Lark syntax. Each method returns an expression for use in a rule."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._grammars: list[msgspec.Raw] = []
        self._bytes = 0

    def rule(self, body: str, lazy: bool = False) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def json(self, schema: Schema, lenient: bool = False) -> str:
        """`lenient` skips the keywords that llguidance lacks, in place of refusing them."""
        options = _JSON_OPTIONS | (_LENIENT_OPTIONS if lenient else {})
        return self._refer_to(json_schema=schema | {"x-guidance": options})

    def response_format(self, given: Mapping[str, Any] | None) -> str | None:
        """None if it allows any text."""
        if given is None:
            return None
        check_size(given, "response_format")
        try:
            kind = msgspec.convert(given, _Text | _JsonObject | _JsonSchema | _Regex | _Choice)
        except msgspec.ValidationError as error:
            raise ShardwrightError(f"response_format is not valid: {error}.") from None
        match kind:
            case _JsonObject():
                return self.json({"type": "object"})
            case _JsonSchema(named):
                return self.json(named.schema)
            case _Regex(regex):
                if (len(regex) - len(regex.rstrip("\\"))) % 2:
                    raise refusal("the regular expression ends in a backslash")
                return self._refer_to(lark_grammar=f"start: /{regex_to_lark(regex, 'dw')}/")
            case _Choice(choices):
                if not choices:
                    raise refusal("there are no choices")
                return self._refer_to(
                    lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"
                )
        return None

    def build(self, start: str) -> str:
        ours = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        return msgspec.json.encode({"grammars": [ours, *self._grammars]}).decode()

    def _refer_to(self, **grammar: object) -> str:
        name = f"part_{len(self._grammars)}"
        self._grammars.append(msgspec.Raw(msgspec.json.encode({"name": name, **grammar})))
        self._bytes += len(self._grammars[-1])
        if self._bytes > _MAX_GRAMMAR_BYTES:
            raise refusal(f"its schemas together are past {_MAX_GRAMMAR_BYTES:,} bytes")
        return f"@{name}"


def literal(text: str) -> str:
    """An expression for exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def of_response_format(given: Mapping[str, Any] | None) -> str | None:
    """The grammar of a text that is nothing but the answer."""
    builder = Builder()
    answer = builder.response_format(given)
    return builder.build(answer) if answer else None


def check_size(value: object, what: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 2):  # a response_format or a tool holds its schema two levels down
        containers = (one.values() if isinstance(one, dict) else one for one in level)
        level = [
            child
            for container in containers
            for child in container  # type: ignore[attr-defined]
            if isinstance(child, dict | list)
        ]
        if len(level) > MAX_BYTES:
            break
    else:
        if level:
            raise ShardwrightError(f"{what} is nested past {MAX_DEPTH} levels. Use $defs and $ref.")
    try:
        too_large = bool(level) or len(msgspec.json.encode(value)) > MAX_BYTES
    except (TypeError, UnicodeError) as error:
        raise ShardwrightError(f"{what} is not JSON: {error}.") from None
    if too_large:
        raise ShardwrightError(f"{what} is past the limit of {MAX_BYTES:,} bytes. Shorten it.")


@lru_cache(32)
def check(grammar: str) -> None:
    """Compile it with no vocabulary, which finds all but the errors of a particular text."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if failed:
        raise refusal(messages[0])


def refusal(reason: str) -> ShardwrightError:
    brief = " ".join(reason.split())[:300].rstrip(".")
    return ShardwrightError(f"The output cannot be held to this format: {brief}. Simplify it.")
