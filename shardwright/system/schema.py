"""Converting a config to msgspec structs, with errors that name the key and the remedy."""

import types
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from shardwright.system.errors import ShardwrightError, nearest, suggestion

T = TypeVar("T")


def convert(config: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError:
        raise ShardwrightError(_explain(config, kind, [], root=kind)) from None


def check_key(key: str, root: type) -> None:
    """Refuse a dotted key that has no place in a struct, naming the nearest that has."""
    kind: Any = root
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if known := fields(kind):
            if part not in known:
                raise ShardwrightError(_unknown_key(parts, depth, list(known), root))
            kind = known[part]
        elif mapping := _arguments(kind, dict):
            kind = mapping[1]
        else:
            return


def fields(kind: Any) -> dict[str, Any]:
    """The types of a struct's fields, by their names in a config. Other types have none."""
    return {field.encode_name: field.type for field in _struct_fields(kind)}


def _explain(value: Any, kind: Any, path: list[str], root: type, described: str = "") -> str:
    """Descend to the innermost part of `value` that does not convert, and say what it should be."""
    key = ".".join(path)
    described = _description(kind) or described
    if isinstance(value, dict) and (known := fields(kind)):
        if unknown := [name for name in value if name not in known]:
            return _unknown_key([*path, str(unknown[0])], len(path), list(known), root)
        required = [field.encode_name for field in _struct_fields(kind) if field.required]
        if missing := [name for name in required if name not in value]:
            return f"{'.'.join([*path, missing[0]])} is missing. It is a required key."
    for name, part, part_kind in _parts(value, kind):
        if _error(part, part_kind):
            return _explain(part, part_kind, [*path, *name], root, described)
    if choices := _arguments(kind, Literal):
        return f"{key} cannot be '{value}'. {suggestion(str(value), choices)}"
    if known := fields(kind):
        if isinstance(value, dict):
            return f"{key}: {_error(value, kind)}."  # raised by the struct's __post_init__
        described = f"a mapping with the keys {', '.join(known)}"
    return f"{key} cannot be {value!r}. It is {described}."


def _parts(value: Any, kind: Any) -> Iterator[tuple[list[str], Any, Any]]:
    """Each part of a container: what it adds to the key, its value and its type."""
    if isinstance(value, dict) and (known := fields(kind)):
        yield from (([name], part, known[name]) for name, part in value.items())
    elif isinstance(value, dict) and (mapping := _arguments(kind, dict)):
        yield from (([], name, mapping[0]) for name in value)
        yield from (([str(name)], part, mapping[1]) for name, part in value.items())
    elif isinstance(value, list) and (items := _arguments(kind, list)):
        yield from (([str(index)], part, items[0]) for index, part in enumerate(value))


def _unknown_key(parts: list[str], depth: int, siblings: list[str], root: type) -> str:
    """`parts[depth]` is not among `siblings`."""
    before, after = parts[:depth], parts[depth + 1 :]
    guesses = [key for key in _dotted_keys(root) if key.rpartition(".")[2] == parts[-1]]
    if len(guesses) != 1:
        guesses = [".".join([*before, name, *after]) for name in nearest(parts[depth], siblings)]
    if len(guesses) == 1:
        return f"Unknown key '{'.'.join(parts)}'. Did you mean '{guesses[0]}'?"
    choices = guesses or [".".join([*before, name]) for name in siblings]
    return f"Unknown key '{'.'.join(parts)}'. Choose from: {', '.join(choices)}."


def _dotted_keys(kind: Any) -> Iterator[str]:
    for name, child in fields(kind).items():
        yield name
        yield from (f"{name}.{key}" for key in _dotted_keys(child))


def _error(value: object, kind: Any) -> msgspec.ValidationError | None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        return error
    return None


def _unwrapped(kind: Any) -> Iterator[Any]:
    """The members of a union, each followed by the metadata of its `Annotated`."""
    if get_origin(kind) in (Annotated, typing.Union, types.UnionType):
        for argument in get_args(kind):
            yield from _unwrapped(argument)
    else:
        yield kind


def _arguments(kind: Any, origin: object) -> tuple[Any, ...]:
    """For example, (str, int) from `dict[str, int] | None` and `dict`."""
    return next((get_args(one) for one in _unwrapped(kind) if get_origin(one) is origin), ())


def _struct_fields(kind: Any) -> tuple[msgspec.structs.FieldInfo, ...]:
    structs = (one for one in _unwrapped(kind) if hasattr(one, "__struct_fields__"))
    return next(map(msgspec.structs.fields, structs), ())


def _description(kind: Any) -> str | None:
    metas = (one for one in _unwrapped(kind) if isinstance(one, msgspec.Meta))
    return next((meta.description for meta in metas if meta.description), None)
