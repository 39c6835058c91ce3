"""The header of a safetensors file, read or written, so that the data can be streamed."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from shardwright.checkpoints.stored import Stored, unreadable
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.system.files import MAX_HEADER_BYTES

if TYPE_CHECKING:
    from shardwright.formats.floats import Array

_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_WRITE_BEHIND_BYTES = 16 << 20
_Natural = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: Annotated[tuple[_Natural, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Natural, _Natural]


@dataclass(frozen=True)
class Stream:
    """A tensor to write, as consecutive blocks that are made on demand."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    blocks: Iterable["Array"]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def read_header(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > size - 8:
            raise unreadable(path, "it is truncated, or not a safetensors file")
        if length > MAX_HEADER_BYTES:
            raise unreadable(path, f"its header is past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _Entry])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise unreadable(path, f"its header is damaged ({error})") from None
    tensors = {}
    for name, entry in entries.items():
        dtype = _DTYPES.get(entry.dtype, entry.dtype)
        start, stop = (8 + length + offset for offset in entry.data_offsets)
        if stop > size:
            raise unreadable(path, f"it is truncated: {name} ends at byte {stop:,} of {size:,}")
        if dtype in ITEM_BYTES and stop - start != math.prod(entry.shape) * ITEM_BYTES[dtype]:
            raise unreadable(path, f"its header gives {name} a size that does not fit its shape")
        tensors[name] = Stored.packed(path, start, dtype, entry.shape)
    return tensors


def header_bytes(streams: Sequence[Stream]) -> bytes:
    entries, start = {}, 0
    for stream in streams:
        entries[stream.name] = _Entry(
            _CODES[stream.dtype], stream.shape, (start, start + stream.nbytes)
        )
        start += stream.nbytes
    header = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
    header += b" " * (-(len(header) + 8) % 64)
    return len(header).to_bytes(8, "little") + header


def write(path: Path, streams: Iterable[Stream]) -> None:
    # Sizes with more factors of two go first, which keeps every tensor aligned with no gaps.
    ordered = sorted(streams, key=lambda stream: -math.gcd(stream.nbytes, 64))
    with path.open("wb") as file:
        file.write(header := header_bytes(ordered))
        started = 0
        for block in (block for stream in ordered for block in stream.blocks):
            file.write(block.ravel().view("uint8").data)
            if (unsent := file.tell() - started) >= _WRITE_BEHIND_BYTES:
                # On pages that are still dirty this starts the write, so the disk works as we do.
                os.posix_fadvise(file.fileno(), started, unsent, os.POSIX_FADV_DONTNEED)
                started += unsent
        assert file.tell() == len(header) + sum(stream.nbytes for stream in ordered), path
