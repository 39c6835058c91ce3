"""The heartbeat of a stage that computes without reporting progress."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from shardwright.system import processes

_MAX_INTERVAL_SECONDS = 5.0
_BUSY_SHARE = 0.02  # of one core: more than a process uses while it only polls


@contextlib.contextmanager
def while_busy(report: Callable[[], None], timeout: float | None) -> Iterator[None]:
    """Call `report` now and then, as long as this process or its children use the processor."""
    interval = min(_MAX_INTERVAL_SECONDS, timeout / 4) if timeout else _MAX_INTERVAL_SECONDS
    ended = threading.Event()

    def beat() -> None:
        before = time.process_time()
        while not ended.wait(interval):
            now = _tree_cpu_seconds() - time.thread_time()
            if abs(now - before) > _BUSY_SHARE * interval + 2 / os.sysconf("SC_CLK_TCK"):
                with contextlib.suppress(OSError):  # a full disk is for the stage to report
                    report()
            before = now

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _tree_cpu_seconds() -> float:
    total = 0.0
    for member in processes.tree(os.getpid()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])  # its own, and its ended children's
    return total
