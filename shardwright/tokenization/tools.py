"""The functions that a model may call, and what their schemas say about an argument's text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.grammars import Schema, check_size

NAME = r"[\w.\-]{1,128}"
MAX_TOOLS = 128  # OpenAI's

_DEFINITIONS = ("$defs", "definitions")
_STRING_RULES = {"format", "maxLength", "minLength", "pattern"}
_MOST_REFERENCES = 16


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


class Tool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    @property
    def schema(self) -> Schema:
        """Of the arguments. A function fails on one that it has not declared, so none is let in."""
        given = self.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in given else {}
        return {"type": "object"} | closed | given

    def arguments(self) -> dict[str, tuple[Schema, bool]]:
        """Each one's schema, which stands on its own, and whether it is required."""
        root = self._resolved(self.schema)
        properties, required = root.get("properties"), root.get("required")
        if not isinstance(properties, dict):
            return {}
        definitions = {key: self.schema[key] for key in _DEFINITIONS if key in self.schema}
        arguments = {}
        for key, given in properties.items():
            schema = self._resolved(given)
            if b'"$ref"' in msgspec.json.encode(schema):
                schema = schema | definitions
            arguments[key] = schema, isinstance(required, list) and key in required
        return arguments

    def text_schema(self, schema: Schema) -> tuple[Schema, bool] | None:
        """For an argument that is text, or else null: the text's schema, and whether it may be."""
        kinds, union = schema.get("type"), schema.get("anyOf")
        if isinstance(union, list) and kinds is None:
            options = list(map(self._resolved, union))
        else:
            kinds = kinds if isinstance(kinds, list) else [kinds]
            options = [schema | {"type": kind} for kind in kinds]
        others = [option for option in options if option.get("type") != "null"]
        if len(others) == 1 and others[0].get("type") == "string":
            return others[0], len(options) > 1
        return None

    def _resolved(self, schema: Any) -> Schema:
        for _ in range(_MOST_REFERENCES):
            if not isinstance(schema, dict) or not isinstance(path := schema.get("$ref"), str):
                break
            place, _, name = path.removeprefix("#/").partition("/")
            definitions = self.schema.get(place) if place in _DEFINITIONS else None
            if not isinstance(definitions, dict) or name not in definitions:
                break
            schema = definitions[name]
        return schema if isinstance(schema, dict) else {}


def has_string_rules(schema: Schema) -> bool:
    """Only a JSON string can be held to them, so such an argument is quoted in every format."""
    return not _STRING_RULES.isdisjoint(schema)


class _Entry(msgspec.Struct):
    type: Literal["function"]
    function: Tool


def read_tools(given: list[Mapping[str, Any]]) -> dict[str, Tool]:
    """From OpenAI's list for chat completions."""
    if len(given) > MAX_TOOLS:
        raise ShardwrightError(f"There may be {MAX_TOOLS} tools at most, not {len(given)}.")
    tools: dict[str, Tool] = {}
    for number, entry in enumerate(given):
        try:
            tool = msgspec.convert(entry, _Entry).function
        except msgspec.ValidationError as error:
            raise ShardwrightError(f"tools[{number}] is not a valid function: {error}.") from None
        check_size(entry, f"tools[{number}]")
        if not re.fullmatch(NAME, tool.name, re.ASCII) or tool.name in tools:
            raise ShardwrightError(
                f"tools[{number}] needs a name of its own, of up to 128 letters, digits and _ - ."
            )
        tools[tool.name] = tool
    return tools
