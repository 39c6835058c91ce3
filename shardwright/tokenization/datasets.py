"""Calibration data: from a text, JSON Lines or Parquet file to windows of tokens."""

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from shardwright.models.layout import split_evenly
from shardwright.models.spec import ModelSpec
from shardwright.quantization.settings import Settings
from shardwright.system import files
from shardwright.system.errors import ShardwrightError, suggestion
from shardwright.tokenization.tokenizer import CHARACTERS_A_TOKEN, Tokenizer

Document = str | list[int]

_HUB = "hf://"
_COLUMNS = ("text", "messages", "input_ids", "prompt", "content")
_MAX_TEXT_BYTES = 256 << 20
_MOST_READ = 1 << 24  # characters or ids of a file's records: many times what the windows take
_FEWEST_TOKENS = 16


def locate(calibration: str | None) -> Path:
    """The file, which is fetched if it is on the Hub."""
    assert calibration
    if calibration.endswith(".parquet") and not find_spec("pyarrow"):
        raise ShardwrightError("Reading Parquet needs pyarrow. Install the `parquet` extra.")
    if calibration.startswith(_HUB):
        from shardwright.system import hub

        return hub.fetch_data_file(calibration.removeprefix(_HUB))
    if not (path := Path(calibration).expanduser()).is_file():
        raise ShardwrightError(
            f"quantize.calibration={calibration} is not a file. Give a path, or for a file on the "
            f"Hub {_HUB}datasets/OWNER/NAME/FILE."
        )
    return path


def windows(settings: Settings, spec: ModelSpec, tokenizer: Tokenizer | None) -> list[list[int]]:
    """Equally long, and spread evenly over the data. Short data gives fewer."""
    path, (count, length) = locate(settings.calibration), settings.extent(spec)
    documents, tokens = _documents(path, settings.column), list[int]()
    if all(isinstance(document, str) for document in documents):
        if tokenizer is None:
            raise ShardwrightError(
                "This checkpoint has no tokenizer, so quantize.calibration must hold token ids: "
                'JSON Lines such as {"input_ids": [1, 2, 3]}.'
            )
        text = "\n\n".join(map(str, documents)).strip()
        for span in filter(
            None, split_evenly(range(len(text)), min(count, len(text) // length + 1))
        ):
            start = text[span.start : span[: length * CHARACTERS_A_TOKEN].stop]
            tokens += tokenizer.encode(start)[:length]
    else:
        ids = _token_ids(documents, spec.vocab, path)
        for span in split_evenly(range(len(ids)), count):
            tokens += ids[span.start : span[:length].stop]
    if len(tokens) < _FEWEST_TOKENS:
        raise ShardwrightError(f"{path} has too little text to calibrate on: {len(tokens)} tokens.")
    length = min(length, len(tokens))
    return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length)]


def _documents(path: Path, column: str | None) -> list[Document]:
    if path.suffix in (".gz", ".zst", ".zip", ".arrow", ".csv"):
        raise ShardwrightError(
            f"{path} is not plain text, JSON Lines or Parquet. Convert it first."
        )
    if path.suffix not in (".jsonl", ".ndjson", ".json", ".parquet"):
        return [files.read_text(path, _MAX_TEXT_BYTES)]
    documents, size = [], 0
    for where, record in (_parquet_rows if path.suffix == ".parquet" else _json_lines)(path):
        if document := _document(record, column, where):
            documents.append(document)
            if (size := size + len(document)) > _MOST_READ:
                break
    return documents


def _json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_TEXT_BYTES), b""), start=1):
            if line.startswith((b"\xff\xfe", b"\xfe\xff")):
                raise ShardwrightError(f"{path} is UTF-16. Save it as UTF-8.")
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                where = f"Line {number} of {path}, which should hold one JSON object,"
                yield f"Line {number} of {path}", files.parse_json(line, dict, where)


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256):
            yield from ((f"A row of {path}", row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise ShardwrightError(f"{path} cannot be read as Parquet: {error}") from None


def _document(record: dict[str, Any], column: str | None, where: str) -> Document | None:
    column = column or next((name for name in _COLUMNS if name in record), _COLUMNS[0])
    if column not in record:
        raise ShardwrightError(
            f"{where} has no '{column}'. Set quantize.column. {suggestion(column, record)}"
        )
    try:
        value = record[column]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "\n".join(turn.content or "" for turn in msgspec.convert(value, list[_Turn]))
        document: Document | None = msgspec.convert(value, Document | None)
    except msgspec.ValidationError:
        raise ShardwrightError(
            f"{where}: '{column}' is neither text, chat messages nor token ids."
        ) from None
    return document


class _Turn(msgspec.Struct):
    content: str | None


def _token_ids(documents: list[Document], vocab: int, path: Path) -> list[int]:
    lists = [document for document in documents if isinstance(document, list)]
    if len(lists) < len(documents):
        raise ShardwrightError(f"{path} mixes text and token ids. Keep to one.")
    ids = list(chain.from_iterable(lists))
    if min(ids) < 0 or max(ids) >= vocab:
        raise ShardwrightError(f"{path} has a token id outside the vocabulary of {vocab}.")
    return ids
