"""What TensorRT made once and can use again: plans, timings and kernels.

`store prune` may delete any of it at any time, and a cache that cannot be written only costs time.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from shardwright.pipelines.store import SHARED
from shardwright.system import locks
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import value_digest, write_atomically

log = logging.getLogger(__name__)

_DIGEST_BYTES = 16


@dataclass(frozen=True)
class CacheFile:
    """One file: the digest of its contents, then the contents."""

    path: Path

    @classmethod
    def of(cls, store: Path, kind: str, key: object) -> "CacheFile":
        return cls(store / SHARED / "tensorrt" / f"{value_digest(key)}.{kind}")

    def read(self) -> bytes:
        """Empty if it is absent or damaged."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return b""
        digest, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return contents if xxhash.xxh3_128_digest(contents) == digest else b""

    def write(self, contents: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, xxhash.xxh3_128_digest(contents) + contents)
        except OSError as error:
            log.info("%s was not kept: %s", self.path, error.strerror)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other ranks and runs waiting, so that they do not repeat the work."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, ShardwrightError):
                lock = self.path.with_suffix(".lock")
                stack.enter_context(locks.held(lock, f"waiting for {self.path}"))
            yield
