"""Typed messages over a socket. A frame is a 4-byte length and that many bytes of msgpack.

The receiver names the type that it expects, and nothing else is ever constructed: no pickle.
"""

import ast
import os
import select
import socket
import struct
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import msgspec

if TYPE_CHECKING:
    from asyncio import StreamReader

    import numpy as np

T = TypeVar("T")

_LENGTH = struct.Struct("<I")
_ARRAY_EXTENSION = 1
"""Its payload is like a .npy file: a length, a literal of the dtype and shape, and the data."""
_INT64_RANGE = range(-(2**63), 2**63)


def encode(message: object) -> bytearray:
    """The frame of a dataclass or a Struct, which may hold numpy arrays, enums and paths."""
    frame = bytearray(_LENGTH.size)
    try:
        _encoder.encode_into(message, frame, _LENGTH.size)
    except OverflowError:
        plain = msgspec.to_builtins(
            message, enc_hook=_encode_custom, builtin_types=(msgspec.msgpack.Ext, bytes)
        )
        _encoder.encode_into(_spell_big_integers(plain), frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


class Decoder(Generic[T]):
    """For messages of one type, or of a union of tagged Structs."""

    def __init__(self, message_type: Any) -> None:
        # Not strict: Python callers pass 4.0 for an int and 1 for a bool.
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(
            message_type, strict=False, dec_hook=_decode_custom, ext_hook=_decode_array
        )

    def decode(self, body: bytes | bytearray) -> T:
        return self._decoder.decode(body)

    async def read(self, stream: "StreamReader") -> T:
        """The next message of an asyncio stream. Raises EOFError if the peer has closed it."""
        (length,) = _LENGTH.unpack(await stream.readexactly(_LENGTH.size))
        return self.decode(await stream.readexactly(length))


class Channel(Generic[T]):
    """A blocking socket that sends any message and receives those of type T.

    It reads no further than one frame, so `select` on it says whether another is waiting.
    """

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._socket = connection
        self._decoder: Decoder[T] = Decoder(incoming)
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        self.send_frame(encode(message))

    def send_frame(self, frame: bytearray) -> None:
        with self._send_lock:
            self._socket.sendall(frame)

    def receive(self) -> T:
        """Raises EOFError if the peer has closed the socket."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._decoder.decode(self._read(length))

    def poll(self, timeout: float = 0) -> bool:
        """Whether a message, or the end of the stream, has begun to arrive."""
        return bool(readable([self], timeout))

    def fileno(self) -> int:
        return self._socket.fileno()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._socket.close()

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        unfilled = memoryview(data)
        while unfilled:
            if not (count := self._socket.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return data


def readable(channels: list[Channel[T]], timeout: float | None) -> list[Channel[T]]:
    """The channels that have something to read. Empty if none has within `timeout` seconds."""
    poller = select.poll()  # select.select fails on descriptors above 1023
    for channel in channels:
        poller.register(channel, select.POLLIN)
    ready = dict(poller.poll(None if timeout is None else timeout * 1000))
    return [channel for channel in channels if channel.fileno() in ready]


def _encode_custom(value: object) -> object:
    if isinstance(value, Path):
        return os.fsencode(value)
    import numpy as np  # only here and below: the HTTP process sends no array, and saves 12 MB

    if isinstance(value, np.ndarray):
        header = _array_header(value.dtype, value.shape)
        return msgspec.msgpack.Ext(_ARRAY_EXTENSION, header + value.tobytes())
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A message cannot hold a {type(value).__name__}.")


def _decode_custom(expected: type, value: Any) -> Any:
    return Path(os.fsdecode(value)) if expected is Path else value


def _decode_array(code: int, payload: memoryview) -> Any:
    import numpy as np

    start = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
    dtype, shape = _array_layout(bytes(payload[_LENGTH.size : start]))
    # frombuffer refuses a dtype with objects. The copy is aligned and writable, as torch needs.
    return np.frombuffer(payload[start:], dtype).reshape(shape).copy()


@lru_cache(1024)
def _array_header(dtype: "np.dtype[Any]", shape: tuple[int, ...]) -> bytes:
    from numpy.lib.format import dtype_to_descr

    if dtype.hasobject:
        raise TypeError("A message cannot hold an array of Python objects.")
    header = repr((dtype_to_descr(dtype), shape)).encode()
    return _LENGTH.pack(len(header)) + header


@lru_cache(1024)
def _array_layout(header: bytes) -> tuple["np.dtype[Any]", tuple[int, ...]]:
    from numpy.lib.format import descr_to_dtype

    description, shape = ast.literal_eval(header.decode())
    return descr_to_dtype(description), shape


def _spell_big_integers(value: object) -> object:
    """msgpack's integers have 64 bits, and a user's seed may have more. The decoder parses text."""
    if isinstance(value, dict):
        return {key: _spell_big_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_big_integers(item) for item in value]
    return str(value) if isinstance(value, int) and value not in _INT64_RANGE else value


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_custom)
