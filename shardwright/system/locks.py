"""File locks, shared or exclusive. The kernel frees those of a process that dies.

The last holder deletes the lock's file, so a lock is good only if its file still has the name.
"""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.system.errors import ShardwrightError

log = logging.getLogger(__name__)

_QUIET_SECONDS = 1.0


@contextmanager
def held(path: Path, waiting: str, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock. `waiting` is logged if that takes a while."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    quiet_until = time.monotonic() + _QUIET_SECONDS
    while (descriptor := _acquire(path, mode | fcntl.LOCK_NB)) is None:
        if time.monotonic() > quiet_until:
            log.warning("%s", waiting)
            descriptor = _acquire(path, mode)
            break
        time.sleep(0.02)
    try:
        yield
    finally:
        _release(path, descriptor)


@contextmanager
def attempt(path: Path) -> Iterator[bool]:
    """Hold a lock if nobody else does, and say whether that is so."""
    descriptor = _acquire(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        yield descriptor is not None
    finally:
        _release(path, descriptor)


def clear(path: Path) -> bool:
    """Delete a lock's file if its holders are dead. Returns whether the lock is free."""
    if not path.exists():
        return True
    with attempt(path) as free:
        return free


def _acquire(path: Path, operation: int) -> int | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with contextlib.ExitStack() as cleanup:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            cleanup.callback(os.close, descriptor)
            if not _lock(path, descriptor, operation):
                return None
            if _is_named(path, descriptor):
                cleanup.pop_all()
                return descriptor


def _release(path: Path, descriptor: int | None) -> None:
    if descriptor is None:
        return
    try:
        if _lock(path, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) and _is_named(path, descriptor):
            path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def _lock(path: Path, descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        raise ShardwrightError(
            f"{path.parent} is on a file system without locks ({error.strerror}). Choose another "
            "folder, or mount it with flock."
        ) from None
    return True


def _is_named(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
