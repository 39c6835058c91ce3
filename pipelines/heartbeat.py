"""The signs of life of a stage that computes without reporting progress."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from shardwright.system import processes

_LONGEST_PAUSE = 5.0
_BUSY_SHARE = 0.02  # of one core: more than a process uses while it only polls


@contextlib.contextmanager
def while_busy(report: Callable[[], None], timeout: float | None) -> Iterator[None]:
    """Call `report` now and then, as long as this process or its children use the processor."""
    pause, ended = min(_LONGEST_PAUSE, (timeout or float("inf")) / 4), threading.Event()

    def beat() -> None:
        before = time.process_time()
        while not ended.wait(pause):
            now = _tree_seconds() - time.thread_time()
            if abs(now - before) > _BUSY_SHARE * pause + 2 / os.sysconf("SC_CLK_TCK"):
                with contextlib.suppress(OSError):  # on a full disk, the stage's own error counts
                    report()
            before = now

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _tree_seconds() -> float:
    total = 0.0
    for member in processes.tree(os.getpid()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])  # its own, and its ended children's
    return total
