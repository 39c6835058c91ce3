"""Which process of a job was killed. Launchers say so only in words, each in its own."""

import re
import signal
from collections.abc import Mapping

_BY_NUMBER = re.compile(
    r"\](\d+):Return code = \d+, signaled with Killed"  # MPICH on one host
    r"|process rank (\d+) with PID \d+ on node \S+ exited on\s+signal 9\b"  # Open MPI
    r"|: task (\d+): (?:Killed|Out Of Memory)"  # Slurm
)
_BY_PID = re.compile(r"PID (\d+) RUNNING AT \S+\s+=\s+EXIT CODE: 9\b")  # MPICH's general launcher


def was_killed(code: int | None, output: str) -> bool:
    statuses = (-signal.SIGKILL, signal.SIGKILL, 128 + signal.SIGKILL)
    return code in statuses or bool(_BY_NUMBER.search(output) or _BY_PID.search(output))


def victim(output: str, numbers: Mapping[int, int]) -> int | None:
    """The number in its job of the process that was killed first. `numbers` is by process id."""
    if match := _BY_NUMBER.search(output):
        return int(next(filter(None, match.groups())))
    return numbers.get(int(match[1])) if (match := _BY_PID.search(output)) else None
