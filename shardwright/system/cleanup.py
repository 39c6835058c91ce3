"""What a job keeps outside the store, in the temporary folder and in /dev/shm, and clearing it."""

import contextlib
import fcntl
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.system import locks

_SHARED_MEMORY = Path("/dev/shm")
_SEGMENTS = ("mpich_shm_", "mpich_vci_", "ucx_shm_posix_", "vader_segment.", "sm_segment.")
_LOCKS = f"shardwright-{'[0-9a-f]' * 16}.lock"


@contextmanager
def private_folder(parent: Path | None = None) -> Iterator[Path]:
    """A folder that only this user can enter, for as long as an MPI job runs.

    It is in `parent`, or the temporary folder. It is deleted afterwards, with the job's shared
    memory. If this process is killed, the next `sweep` does that.
    """
    sweep(parent)
    lock = Path(parent or tempfile.gettempdir(), f"shardwright-{secrets.token_hex(8)}.lock")
    with locks.held(lock, f"waiting for {lock}"):
        try:
            lock.with_suffix("").mkdir(0o700)
            yield lock.with_suffix("")
        finally:
            _clear(lock)


def sweep(parent: Path | None = None) -> None:
    """Clear what this user's killed jobs left on this host."""
    for lock in Path(parent or tempfile.gettempdir()).glob(_LOCKS):
        with contextlib.suppress(FileNotFoundError):
            if lock.lstat().st_uid == os.getuid():
                with locks.attempt(lock) as abandoned:
                    if abandoned:
                        _clear(lock)


def unlink_mapped_segments() -> None:
    """Unlink MPICH's shared memory while it is mapped. MPICH does so only after a clean exit."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if (name := line.split()[-1]).startswith(f"{_SHARED_MEMORY}/mpich_"):
            Path(name).unlink(missing_ok=True)


def _clear(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        started_ns = lock.stat().st_ctime_ns
        for segment in _SHARED_MEMORY.iterdir():
            if segment.name.startswith(_SEGMENTS):
                with contextlib.suppress(OSError):  # it is in use, gone, or another user's
                    _delete_if_unused(segment, started_ns)


def _delete_if_unused(segment: Path, since_ns: int) -> None:
    status = segment.lstat()
    if status.st_uid == os.getuid() and status.st_ctime_ns >= since_ns:
        with segment.open("rb") as file:
            # The kernel leases only a file that nobody else has open or mapped. A broken lease
            # sends a signal, so choose one that is ignored.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            segment.unlink()
