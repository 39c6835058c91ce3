"""Time a command, a `sync` included, and watch the resident memory of its whole process tree."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import psutil

from shardwright.system.processes import tree

SHARDWRIGHT = [sys.executable, "-P", "-m", "shardwright"]


@dataclass
class Usage:
    seconds: float = 0
    tree_bytes: int = 0
    process_bytes: int = 0


def measure(command):
    os.sync()
    usage, started = Usage(), time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [member.memory_info().rss for member in tree(process.pid)]
                usage.tree_bytes = max(usage.tree_bytes, sum(sizes))
                usage.process_bytes = max(usage.process_bytes, *sizes, 0)
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
    os.sync()
    usage.seconds = time.perf_counter() - started
    return usage
