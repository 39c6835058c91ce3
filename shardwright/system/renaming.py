"""Replacing a folder so that its name always leads to the whole old one or the whole new one."""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

from shardwright.system import files

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_TWO_RENAMES = """
import os, sys
new, target, aside = sys.argv[1:]
try:
    os.rename(target, aside)
    os.rename(new, target)
except OSError as error:
    sys.exit(error.errno)
"""


def replace_folder(new: Path, target: Path, aside: Path) -> None:
    """Move `new` to `target`, and delete what was there. `aside` is a free name nearby."""
    if not target.exists():
        new.rename(target)
    elif not _exchange(new, target):
        _rename_twice(new, target, aside)
    files.flush(target.parent)
    for old in (new, aside):
        shutil.rmtree(old, ignore_errors=True)


def restore(target: Path, aside: Path) -> None:
    """Put the old folder back if a power cut stopped `replace_folder` between its renames."""
    if aside.is_dir() and not target.exists():
        aside.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names atomically. False where that is not supported, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), str(second))


def _rename_twice(new: Path, target: Path, aside: Path) -> None:
    """A process in a session of its own makes both renames, even if this one is killed."""
    command = [sys.executable, "-I", "-S", "-c", _TWO_RENAMES, str(new), str(target), str(aside)]
    if code := subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True).returncode:
        restore(target, aside)
        code = code if code > 0 else errno.EINTR
        raise OSError(code, os.strerror(code), str(target))
