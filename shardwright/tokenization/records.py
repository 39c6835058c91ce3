"""The documents in a file of records: JSON Lines, a JSON array or Parquet."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion
from shardwright.tokenization import json_lines

Document = str | list[int]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")

_COLUMNS = ("text", "messages", "conversations", "conversation", "input_ids", "prompt", "content")
_MESSAGE_KEYS = ("name", "reasoning_content", "thinking", "tool_calls", "tool_call_id")
_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_PARQUET_ROWS = 32
_PARQUET_BUFFER_BYTES = 1 << 20

_Records = Iterator[tuple[str, dict[str, Any]]]
"""Each with the words that say where it is."""


class _Part(msgspec.Struct):
    text: str


class _Turn(msgspec.Struct):
    """Of a chat: OpenAI's has `content`, and ShareGPT's has `value`."""

    content: str | list[_Part] | msgspec.UnsetType | None = msgspec.UNSET
    value: str | msgspec.UnsetType | None = msgspec.UNSET
    tool_calls: Any = None

    def __post_init__(self) -> None:
        if self.content is self.value is msgspec.UNSET and self.tool_calls is None:
            raise ValueError("a turn has no text")

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or self.value or ""


def documents(path: Path, column: str | None, column_setting: str) -> Iterator[Document]:
    """The text or the token ids of each record that has any. A chat's turns are joined."""
    return (document for _, _, document in _values(path, column, column_setting))


def chats(
    path: Path, column: str | None, column_setting: str
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Where each chat is, and its messages in OpenAI's form. None if the file begins otherwise."""
    if path.suffix.lower() not in SUFFIXES:
        return
    for number, (where, value, _) in enumerate(_values(path, column, column_setting)):
        if _is_chat(value):
            yield where, [_message(turn) for turn in value]
        elif number == 0:
            return
        else:
            raise ShardwrightError(f"{where} is no chat, and those before it are. Keep to one.")


def _values(
    path: Path, column: str | None, column_setting: str
) -> Iterator[tuple[str, Any, Document]]:
    for where, record in _records(path):
        key = column or next((name for name in _COLUMNS if name in record), _COLUMNS[0])
        if key not in record:
            raise ShardwrightError(
                f"{where} has no '{key}'. Set {column_setting}. {suggestion(key, record)}"
            )
        try:
            document = _document(record[key])
        except msgspec.ValidationError:
            raise ShardwrightError(
                f"{where}: '{key}' is neither text, chat messages nor token ids."
            ) from None
        if document:
            yield where, record[key], document


def _is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn.get("role") or turn.get("from") or "user")
    kept = {key: turn[key] for key in _MESSAGE_KEYS if key in turn}
    return kept | {"role": _ROLES.get(role, role), "content": msgspec.convert(turn, _Turn).text}


def _document(value: object) -> Document | None:
    if _is_chat(value):
        return "\n".join(turn.text for turn in msgspec.convert(value, list[_Turn]))
    document: Document | None = msgspec.convert(value, Document | None)
    return document


def _records(path: Path) -> _Records:
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    with path.open("rb") as file:
        start = file.read(256).removeprefix(codecs.BOM_UTF8).lstrip()
    return _json_array(path) if start.startswith(b"[") else _json_lines(path)


def _json_lines(path: Path) -> _Records:
    for number, line in json_lines.numbered(path.open("rb"), str(path)):
        where = f"Line {number} of {path}"
        yield where, json_lines.parse(line, f"{where}, which should hold one JSON object,")


def _json_array(path: Path) -> _Records:
    limit = json_lines.MAX_LINE_CHARACTERS
    if path.stat().st_size > limit:
        raise ShardwrightError(
            f"{path} is one JSON array, and past the limit of {limit >> 20} MiB for that. "
            "Convert it to JSON Lines, as `jq -c '.[]'` does."
        )
    for number, record in enumerate(files.read_json(path, list[dict[str, Any]]), start=1):
        yield f"Record {number} of {path}", record


def _parquet_rows(path: Path) -> _Records:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a row group is read page by page and not whole.
        table = pyarrow.parquet.ParquetFile(
            path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
        )
        for batch in table.iter_batches(_PARQUET_ROWS, use_threads=False):
            yield from ((f"A row of {path}", row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ShardwrightError(f"{path} cannot be read as Parquet: {error}") from None
