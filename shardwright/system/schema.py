"""Checking a config against a JSON Schema, in words that name the key and the remedy."""

from collections.abc import Iterator, Mapping
from typing import Any

import jsonschema

from shardwright.system.errors import ShardwrightError, suggestion

Schema = Mapping[str, Any]


def check(config: object, schema: Schema) -> None:
    error = jsonschema.exceptions.best_match(
        jsonschema.Draft202012Validator(schema).iter_errors(config)
    )
    if error is None:
        return
    path = [str(part) for part in error.absolute_path]
    key, rule, value = ".".join(path), error.schema, error.instance
    assert isinstance(rule, Mapping)
    if error.validator == "additionalProperties":
        unknown = next(name for name in value if name not in rule["properties"])
        check_key(".".join([*path, str(unknown)]), schema)
    if error.validator == "enum":
        choices = [str(choice) for choice in rule["enum"]]
        raise ShardwrightError(f"{key} cannot be '{value}'. {suggestion(str(value), choices)}")
    if error.validator != "required" and "description" in rule:
        raise ShardwrightError(f"{key} cannot be {value!r}. It is {rule['description']}.")
    raise ShardwrightError(f"{key}: {error.message}.")


def check_key(key: str, schema: Schema) -> None:
    """Refuse a dotted key that the schema has no place for, naming the nearest that it has."""
    rule, parts = schema, key.split(".")
    for depth, part in enumerate(parts):
        other = rule.get("additionalProperties", True)
        if part in rule.get("properties", {}):
            rule = rule["properties"][part]
        elif other is True:
            return
        elif other:
            rule = other
        else:
            siblings = [".".join([*parts[:depth], name]) for name in rule["properties"]]
            known = {*siblings, *_keys(schema)}
            misplaced = [name for name in known if name.rpartition(".")[2] == parts[-1]]
            advice = f"Did you mean '{misplaced[0]}'?" if len(misplaced) == 1 else None
            raise ShardwrightError(f"Unknown key '{key}'. {advice or suggestion(key, known)}")


def _keys(rule: Schema) -> Iterator[str]:
    for name, child in rule.get("properties", {}).items():
        yield name
        yield from (f"{name}.{key}" for key in _keys(child))
