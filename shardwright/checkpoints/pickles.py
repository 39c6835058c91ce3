"""The tensors of a file from `torch.save`, located without torch and without running its pickle."""

import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from shardwright.checkpoints.stored import Stored, unreadable
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import MAX_HEADER_BYTES

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_OPCODES = 2_000_000  # a tensor takes about 30
_STORAGES = {
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "DoubleStorage": ("float64", 8),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
}


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    item_bytes: int


@dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Locator(pickle.Unpickler):
    """Answers the few names that a state dict uses with descriptions, and refuses all others."""

    def __init__(self, data: IO[bytes], path: Path) -> None:
        super().__init__(io.BytesIO(_next_pickle(data)))
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *geometry: _Tensor(
                storage,
                *msgspec.convert(geometry[:3], tuple[int, tuple[int, ...], tuple[int, ...]]),
            )
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        raise ShardwrightError(
            f"{self.path} would run {module}.{name} when loaded, so it is refused. "
            "Save the bare state dict, or use safetensors."
        )

    def persistent_load(self, identifier: Any) -> _Storage:
        _, (dtype, item_bytes), key, *_ = identifier
        storage = _Storage(*msgspec.convert((key, dtype, item_bytes), tuple[str, str, int]))
        return self.storages.setdefault(key, storage)


def _next_pickle(file: IO[bytes]) -> bytes:
    """The unpickler allocates whatever a length or a memo's index says, so check those first."""
    start, data = file.tell(), io.BytesIO(file.read(MAX_HEADER_BYTES))
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MAX_OPCODES:
            raise ValueError(f"its index is past the limit of {_MAX_OPCODES:,} steps")
        if opcode.name.endswith("PUT") and int(argument or 0) > count:
            raise ValueError("its memo is damaged")
    file.seek(start + data.tell())
    return data.getvalue()[: data.tell()]


def read_header(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        read = _read_zip if file.read(2) == b"PK" else _read_legacy
        file.seek(0)
        try:
            state, extents = read(file, path)
            tensors = {name: value for name, value in state.items() if isinstance(value, _Tensor)}
            return {str(name): _locate(path, tensor, extents) for name, tensor in tensors.items()}
        except ShardwrightError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise unreadable(path, f"it is truncated, or not a PyTorch file ({error})") from None


def _locate(path: Path, tensor: _Tensor, extents: dict[str, range]) -> Stored:
    extent, item_bytes = extents[tensor.storage.key], tensor.storage.item_bytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
    offset = extent.start + tensor.start * item_bytes
    end = offset + (last + 1) * item_bytes
    if min(tensor.start, *tensor.strides, 0) < 0 or end > min(extent.stop, path.stat().st_size):
        raise ValueError("a tensor lies outside its storage")
    return Stored(path, offset, tensor.storage.dtype, tensor.shape, tensor.strides)


def _read_zip(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    archive, extents = zipfile.ZipFile(file), {}
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
        raise ShardwrightError(f"{path} was saved on a big-endian machine. Use safetensors.")
    for name, member in members.items():
        if name.startswith("data/"):
            if member.compress_type != zipfile.ZIP_STORED:
                raise ShardwrightError(f"{path} has been compressed. Save it again with torch.")
            file.seek(member.header_offset + 26)  # the lengths of the name and the extra field
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            extents[name.removeprefix("data/")] = range(start, start + member.file_size)
    index = archive.open(members["data.pkl"]).read(MAX_HEADER_BYTES)
    return _Locator(io.BytesIO(index), path).load(), extents


def _read_legacy(file: IO[bytes], path: Path) -> tuple[Any, dict[str, range]]:
    """The format before PyTorch 1.6: five pickles, then each storage behind its length."""
    if file.read(1) != pickle.PROTO or file.seek(0) or _Locator(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("wrong magic number")
    _version, _system = _Locator(file, path).load(), _Locator(file, path).load()
    locator, extents = _Locator(file, path), {}
    state = locator.load()
    for key in _Locator(file, path).load():
        (count,) = struct.unpack("<q", file.read(8))
        extents[key] = range(file.tell(), file.tell() + count * locator.storages[key].item_bytes)
        file.seek(extents[key].stop)
    return state, extents
