"""What TensorRT made once and can use again: plans, timings and kernels.

Any of it may be deleted at any time, and a cache that cannot be written only costs time.
"""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import xxhash

from shardwright.system.files import value_digest

log = logging.getLogger(__name__)

_DIGEST_BYTES = 16


@dataclass(frozen=True)
class Entry:
    """One file: the digest of its contents, then the contents."""

    path: Path

    @classmethod
    def of(cls, store: Path, kind: str, key: object) -> "Entry":
        return cls(store / "shared" / "tensorrt" / f"{value_digest(key)}.{kind}")

    def read(self) -> bytes:
        """Empty if it is absent or damaged."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return b""
        digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return contents if xxhash.xxh3_128_digest(contents) == digest else b""

    def write(self, contents: bytes) -> None:
        aside = self.path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(xxhash.xxh3_128_digest(contents) + contents)
            aside.replace(self.path)
        except OSError as error:
            log.info("%s was not kept: %s", self.path, error.strerror)
            with contextlib.suppress(OSError):
                aside.unlink()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other ranks and runs waiting, so that they do not repeat the work."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path.with_suffix(".lock")))
            yield
