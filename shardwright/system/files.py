"""Reading, writing and fingerprinting files."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import xxhash

from shardwright.system.errors import ShardwrightError

T = TypeVar("T")

MAX_JSON_BYTES = 100 << 20
MAX_HEADER_BYTES = 16 << 20
MAX_JSON_DEPTH = 64

_CHECKSUM = "checksum"


@dataclass(frozen=True)
class FileRecord:
    """A file's digest, and the stat fields that show it unchanged without reading it again."""

    digest: str
    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        status = path.stat()
        return cls(file_digest(path), status.st_size, status.st_mtime_ns, status.st_ino)

    def matches(self, path: Path, checked_ns: int | None = None) -> bool:
        # Path.is_file raises on a name that is too long, which a damaged manifest can hold.
        if not os.path.isfile(path) or (status := path.stat()).st_size != self.size:  # noqa: PTH113
            return False
        untouched = (status.st_mtime_ns, status.st_ino) == (self.mtime_ns, self.inode)
        if checked_ns is not None and status.st_ctime_ns > checked_ns:
            untouched = False
        return untouched or file_digest(path) == self.digest


def damaged(
    folder: Path, records: Mapping[str, FileRecord], checked_ns: int | None = None
) -> str | None:
    """The name of the first file that is missing or differs from its record.

    An edit can restore a file's mtime, but not its ctime. With `checked_ns`, when the files were
    last known to be sound, any whose ctime is later is read again.
    """
    unlike = (name for name, kept in records.items() if not kept.matches(folder / name, checked_ns))
    return next(unlike, None)


def outside(names: Iterable[str]) -> str | None:
    """The first name that leads out of the folder that it is relative to."""
    return next((name for name in names if name.startswith("/") or ".." in Path(name).parts), None)


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            hasher.update(buffer[:count])
    return hasher.hexdigest()


def value_digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted", enc_hook=str))


def stamp(path: Path) -> str:
    """Identify a file that is too large to hash by its size, mtime and ctime."""
    if not os.path.exists(path):  # noqa: PTH110
        return "missing"
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def files_under(folder: Path) -> Iterator[str]:
    """Every file below a folder, by relative name, in order."""
    paths = sorted(folder.rglob("*"))
    return (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def statuses_under(folder: Path) -> dict[str, os.stat_result]:
    """The same with each file's lstat, for a folder that other runs may be changing."""
    statuses = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                statuses[path.relative_to(folder).as_posix()] = path.lstat()
    return statuses


def flush(path: Path) -> None:
    """Force a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_text(path: Path, limit: int) -> str:
    if not path.is_file():
        raise ShardwrightError(f"{path} is not a file.")
    if path.stat().st_size > limit:
        raise ShardwrightError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ShardwrightError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def read_json(path: Path, kind: type[T], limit: int = MAX_JSON_BYTES) -> T:
    """Read a JSON file and check it against a type."""
    return parse_json(read_text(path, limit), kind, str(path))


def parse_json(text: str | bytes, kind: type[T], where: str) -> T:
    try:
        value = msgspec.json.decode(text, type=kind, dec_hook=_decode_path)
        _check_depth(value)
    except RecursionError:
        raise ShardwrightError(
            f"{where} cannot be read: it is nested past the limit of {MAX_JSON_DEPTH} levels."
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ShardwrightError(f"{where} cannot be read: {error}.") from None
    return value


def json_values(value: object) -> Any:
    """A value as it would be read back from JSON."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    aside = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        aside.write_bytes(data)
        aside.replace(path)
    except BaseException:
        aside.unlink(missing_ok=True)
        raise


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value, enc_hook=str)) + b"\n")


def write_manifest(path: Path, manifest: object) -> None:
    """Write a dataclass to the disk as JSON, with a checksum of its values."""
    values = json_values(manifest)
    write_json(path, values | {_CHECKSUM: value_digest(values)})
    flush(path)


def read_manifest(path: Path, kind: type[T]) -> T:
    """Read what `write_manifest` wrote, and refuse it if a value has changed since."""
    text = read_text(path, MAX_JSON_BYTES)
    values = parse_json(text, dict, str(path))
    if values.pop(_CHECKSUM, None) != value_digest(values):
        raise ShardwrightError(f"{path} has been altered: its checksum is missing or wrong.")
    return parse_json(text, kind, str(path))


def _check_depth(value: object) -> None:
    """Whatever walks a value later would overflow the stack on one that only just parsed."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (nested := [item for item in level if isinstance(item, (dict, list))]):
            return
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    raise RecursionError


def _decode_path(kind: type, value: Any) -> Any:
    return _path(value) if kind is Path and isinstance(value, str) else kind(value)


_path = lru_cache(Path)  # the views of a model's experts name a few files thousands of times
