"""Text to token ids and back, by the tokenizer.json that the convert stage stored."""

import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.system.errors import ShardwrightError
from shardwright.tokenization.spec import TOKENIZER_FILE, TokenizerSpec

if TYPE_CHECKING:
    import tokenizers

CHUNK_CHARACTERS = 1 << 16
"""Encoding takes over 100 bytes for each character, so long text goes in chunks of this size."""

_LAST_WORD_GAP = re.compile(r".*(\w(?= \w)|\S\n(?=\w))", re.DOTALL)
_OVERLAP = 64

# Byte-level BPE writes a printable byte as itself, and the others as characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, backend: "tokenizers.Tokenizer", spec: TokenizerSpec) -> None:
        backend.encode_special_tokens = spec.split_special_tokens
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added.items() if token.special
        }
        self.added_ids: dict[str, int] = {
            token.content: token_id for token_id, token in added.items()
        }
        self.byte_ids = {backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)} - {None}
        """The tokens of SentencePiece's byte fallback."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that the model expects around a text, such as BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ShardwrightError(
                f"The text is not valid Unicode at character {error.start}. Give it as UTF-8."
            ) from None
        if threading.current_thread() is threading.main_thread():
            encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            # Only the batch call releases the GIL. Its thread pool upsets a process that forks.
            (encoding,) = self.backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_chunks(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the joined pieces, a chunk at a time and in bounded memory.

        Each chunk is encoded after the end of the one before, so it is not taken for the start of
        a text. The tokens are those of `encode`, unless a whole chunk has no gap between words.
        """
        overlap = ""
        for chunk in _chunks(pieces):
            known = len(self.encode(overlap, add_special_tokens=False))
            yield self.encode(overlap + chunk, add_special_tokens=not overlap)[known:]
            overlap = chunk[-_OVERLAP:]

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token: int) -> bytes:
        """What it adds to a text, which may be part of a character."""
        piece: str | None = self.backend.id_to_token(token)
        if piece is None or token in self.special_tokens:
            return (piece or "").encode()
        if token in self.byte_ids:
            return bytes.fromhex(piece[3:5])
        alone = self.decode([token])
        if "\ufffd" in alone and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return self.decode([token, token])[len(alone) :].encode()  # alone, it may lose a space

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        # The library's own `save` would report a full disk as a bare Exception.
        (folder / TOKENIZER_FILE).write_bytes(self.backend.to_str().encode())

    def has_text(self, token: int) -> bool:
        """A special token has none, nor has an id in the padding of the model's vocabulary."""
        return token not in self.special_tokens and self.backend.id_to_token(token) is not None


def load_tokenizer(folder: Path, spec: TokenizerSpec) -> Tokenizer | None:
    if spec.source is None:
        return None
    import tokenizers  # planning and plain rounding import this module, and need no tokenizer

    path = folder / TOKENIZER_FILE
    try:
        return Tokenizer(tokenizers.Tokenizer.from_file(str(path)), spec)
    except Exception as error:  # the library raises no narrower kind
        raise ShardwrightError(f"{path} cannot be read: {error}. Build the engine again.") from None


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut between two words or lines, where no token reaches across."""
    text = ""
    for piece in pieces:
        text += piece
        start = 0
        while len(text) - start > CHUNK_CHARACTERS:
            gap = _LAST_WORD_GAP.match(text, start, start + CHUNK_CHARACTERS)
            end = gap.end() if gap else start + CHUNK_CHARACTERS
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
