"""Why a process or a job of ranks ended, from its exit status and its last output."""

import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.system.errors import Killed, ShardwrightError

# Launchers name a killed rank only in their output, each in its own words.
_KILLED_RANK = re.compile(
    r"\](\d+):Return code = \d+, signaled with Killed"  # MPICH's gforker
    r"|process rank (\d+) with PID \d+ on node \S+ exited on\s+signal 9\b"  # Open MPI
    r"|: task (\d+): (?:Killed|Out Of Memory)"  # Slurm
)
_KILLED_PID = re.compile(r"PID (\d+) RUNNING AT \S+\s+=\s+EXIT CODE: 9\b")  # MPICH's Hydra
_KILLED_STATUSES = (-signal.SIGKILL, signal.SIGKILL, 128 + signal.SIGKILL)
_LINES_SHOWN = 5


@dataclass(frozen=True)
class ExitCause:
    status: int | None
    """Negative for a signal. None if it was still running, and we stopped it."""
    output: str

    @property
    def killed(self) -> bool:
        """Whether it or one of its ranks got a SIGKILL that we did not send."""
        return self.status in _KILLED_STATUSES or any(
            pattern.search(self.output) for pattern in (_KILLED_RANK, _KILLED_PID)
        )

    def killed_rank(self, ranks_by_pid: Mapping[int, int]) -> int | None:
        """The rank that was killed first, if the launcher said."""
        if match := _KILLED_RANK.search(self.output):
            return int(next(filter(None, match.groups())))
        if match := _KILLED_PID.search(self.output):
            return ranks_by_pid.get(int(match[1]))
        return None

    def error(self, who: str, *, remedy: str = "", waited: float | None = None) -> ShardwrightError:
        """What to tell the user. `waited` is the timeout, in seconds, if there was one."""
        if self.killed:
            return Killed(who)
        if self.status is None:
            ending = f"hung for {waited:g} s" if waited else "stopped answering"
        elif self.status < 0:
            ending = f"died ({signal.strsignal(-self.status)})"
        else:
            ending = f"ended with status {self.status}"
        lines = [f"  {line}" for line in self.output.splitlines() if line.strip("-= \t")]
        summary = f"{who} {ending}. {remedy}".rstrip()
        return ShardwrightError("\n".join([summary, *lines[-_LINES_SHOWN:]]))
