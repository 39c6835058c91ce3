"""What TensorRT tells us while it works: its log, and how far a build has come."""

import logging
from collections import deque
from functools import cache
from typing import Any

from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance

log = logging.getLogger("tensorrt")

_LEVELS = {"VERBOSE": logging.DEBUG, "INFO": logging.INFO, "WARNING": logging.WARNING}

_errors: deque[str] = deque(maxlen=8)


@cache
def logger(trt: Any) -> Any:
    """Passes its messages to `logging`. TensorRT keeps the first logger, so there is only one."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS.get(severity.name, logging.ERROR)
            log.log(level, "%s", message)
            if level == logging.ERROR:
                _errors.append(message)

    return Logger()


def forget_errors() -> None:
    _errors.clear()


def failure(what: str, remedy: str) -> ShardwrightError:
    """TensorRT's calls return only False or None. The cause is the first error that it logged."""
    cause = _errors[0].partition(" In ")[0].rstrip(". ") if _errors else "it gave no reason"
    forget_errors()
    return ShardwrightError(f"TensorRT could not {what} ({cause}). {remedy}")


def monitor(trt: Any, advance: Advance) -> Any:
    """Turns the nested phases of one build into advances that add up to 1 at most."""
    phases: dict[str, tuple[int, int]] = {}  # steps done and in all, the outermost first

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        done = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            phases[name] = 0, steps

        def step_complete(self, name: str, step: int) -> bool:
            if name in phases:
                phases[name] = step + 1, phases[name][1]
            share = 0.0
            for done, steps in reversed(list(phases.values())):
                share = min((done + share) / steps, 1)
            before, self.done = self.done, max(share, self.done)
            advance(self.done - before)
            return True

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

    return Monitor()
