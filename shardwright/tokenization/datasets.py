"""Data for calibration and validation: from a file of text or of records to token ids.

The file is streamed, so memory follows the tokens that are asked for and not the file's size.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, TypeVar

from shardwright.models.parallel import split_evenly
from shardwright.system.errors import ShardwrightError
from shardwright.tokenization import records
from shardwright.tokenization.tokenizer import CHUNK_CHARACTERS, Tokenizer

Piece = TypeVar("Piece", str, list[int])

_HUB = "hf://"
_UNREAD_SUFFIXES = (".arrow", ".bz2", ".csv", ".gz", ".tsv", ".xz", ".zip", ".zst")
_MAX_TEXT_BYTES = 256 << 20
_SPREAD_OVER = 1 << 24  # characters or ids of a file's records: many times what the windows take
_CHARACTERS_A_TOKEN = 32  # far above any tokenizer's average
_FEWEST_TOKENS = 16


@dataclass(frozen=True)
class Dataset:
    path: Path
    setting: str
    """The recipe's key that names the file, for messages."""
    column: str | None = None

    @classmethod
    def locate(cls, name: str, setting: str, column: str | None = None) -> Self:
        """A path, or a file on the Hub, which is fetched."""
        suffix = Path(name).suffix.lower()
        if suffix == ".parquet" and not find_spec("pyarrow"):
            raise ShardwrightError("Reading Parquet needs pyarrow. Install the `parquet` extra.")
        if name.startswith(_HUB):
            from shardwright.system import hub  # its client is slow to import

            path = hub.fetch_data_file(name.removeprefix(_HUB))
        elif not (path := Path(name).expanduser()).is_file():
            raise ShardwrightError(
                f"{setting}={name} is not a file. Give a path, or for a file on the Hub "
                f"{_HUB}datasets/OWNER/NAME/FILE."
            )
        if suffix in _UNREAD_SUFFIXES:
            raise ShardwrightError(
                f"{path} is not plain text, JSON Lines or Parquet. Convert it first."
            )
        if suffix not in records.SUFFIXES and path.stat().st_size > _MAX_TEXT_BYTES:
            raise ShardwrightError(
                f"{path} is larger than the limit of {_MAX_TEXT_BYTES >> 20} MiB. Shorten it."
            )
        return cls(path, setting, column)

    def first_tokens(self, tokenizer: Tokenizer | None, *, vocab: int, count: int) -> list[int]:
        """Short data gives fewer than `count`."""
        if self._holds_ids():
            pieces: Iterable[list[int]] = self._documents(list)
        else:
            pieces = self._require(tokenizer).encode_chunks(self._text())
        return self._checked(list(islice(chain.from_iterable(pieces), count)), vocab)

    def spread_windows(
        self, tokenizer: Tokenizer | None, *, vocab: int, count: int, length: int
    ) -> list[list[int]]:
        """Equally long, and spread evenly over the data. Short data gives fewer."""
        if self._holds_ids():
            size = sum(map(len, self._documents(list, _SPREAD_OVER)))
            spans = [span[:length] for span in split_evenly(range(size), count)]
            tokens = list(chain.from_iterable(_cut(self._documents(list, _SPREAD_OVER), spans)))
        else:
            tokens = self._spread_text(self._require(tokenizer), count, length)
        if len(self._checked(tokens, vocab)) < _FEWEST_TOKENS:
            raise ShardwrightError(f"{self.path} has too little text: {len(tokens)} tokens.")
        length = min(length, len(tokens))
        return [tokens[at : at + length] for at in range(0, len(tokens) - length + 1, length)]

    def _spread_text(self, tokenizer: Tokenizer, count: int, length: int) -> list[int]:
        """One pass measures the text, and a second takes the start of each of its equal parts."""
        extent = _without_outer_space(self._text(_SPREAD_OVER))
        parts = split_evenly(extent, min(count, len(extent) // length + 1))
        spans = [part[: length * _CHARACTERS_A_TOKEN] for part in parts]
        tokens: list[int] = []
        for text in _cut(self._text(_SPREAD_OVER), spans):
            tokens += islice(chain.from_iterable(tokenizer.encode_chunks([text])), length)
        return tokens

    @property
    def _has_records(self) -> bool:
        return self.path.suffix.lower() in records.SUFFIXES

    def _holds_ids(self) -> bool:
        return self._has_records and isinstance(next(self._documents(object), ""), list)

    def _text(self, most_of_records: int | None = None) -> Iterator[str]:
        """Consecutive pieces. A blank line separates one record's text from the next."""
        if self._has_records:
            for number, document in enumerate(self._documents(str, most_of_records)):
                yield f"\n\n{document}" if number else document
            return
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield from iter(lambda: file.read(CHUNK_CHARACTERS), "")
        except UnicodeDecodeError:
            raise ShardwrightError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None

    def _documents(self, kind: type, most: int | None = None) -> Iterator[Any]:
        """They end with the one that takes their total length past `most`."""
        size, column_setting = 0, f"{self.setting.partition('.')[0]}.column"
        for document in records.documents(self.path, self.column, column_setting):
            if not isinstance(document, kind):
                raise ShardwrightError(f"{self.path} mixes text and token ids. Keep to one.")
            yield document
            size += len(document)
            if most and size > most:
                return

    def _require(self, tokenizer: Tokenizer | None) -> Tokenizer:
        if tokenizer is None:
            raise ShardwrightError(
                f"Text needs a tokenizer, and this checkpoint has none. So {self.setting} must "
                'hold token ids: JSON Lines such as {"input_ids": [1, 2, 3]}.'
            )
        return tokenizer

    def _checked(self, tokens: list[int], vocab: int) -> list[int]:
        if not all(0 <= token < vocab for token in tokens):
            raise ShardwrightError(f"{self.path} has a token id outside the vocabulary of {vocab}.")
        return tokens


def _without_outer_space(pieces: Iterable[str]) -> range:
    """Where `strip` would leave the joined pieces."""
    start, stop, offset = None, 0, 0
    for piece in pieces:
        if not piece.isspace():
            if start is None:
                start = offset + len(piece) - len(piece.lstrip())
            stop = offset + len(piece.rstrip())
        offset += len(piece)
    return range(start or 0, stop)


def _cut(pieces: Iterator[Piece], spans: Iterable[range]) -> Iterator[Piece]:
    """These spans of the joined pieces. The spans are in order, and do not overlap."""
    piece, offset = next(pieces, None), 0
    for span in filter(None, spans):
        assert piece is not None
        taken = piece[:0]
        while piece is not None:
            taken += piece[max(span.start - offset, 0) : span.stop - offset]
            if offset + len(piece) >= span.stop:
                break
            offset += len(piece)
            piece = next(pieces, None)
        yield taken
