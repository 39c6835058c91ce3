"""What `generate --input` and the server share in reading OpenAI's JSON."""

from typing import Any, Literal, TypeVar

import msgspec

from shardwright.system.errors import ShardwrightError

T = TypeVar("T")


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None


class _Chat(msgspec.Struct):
    messages: list[_Message]


def given_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls. JSON has one kind of number, so 4.0 is the integer 4."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }


def convert(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)  # logit_bias has ids for keys
    except msgspec.ValidationError as error:
        raise ShardwrightError(f"{error}.") from None


def messages(given: Any) -> list[dict[str, Any]]:
    """As chat templates expect them: `content` is a string, and a developer is the system.

    Every other key goes to the template as it is.
    """
    checked = convert({"messages": given}, _Chat).messages
    plain = []
    for fields, message in zip(given, checked, strict=True):
        content = message.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if message.role == "developer" else message.role
        plain.append(fields | {"role": role, "content": text})
    return plain
