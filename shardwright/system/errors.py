"""Errors that are shown to the user as one message, with no traceback."""

import difflib
import errno
from collections.abc import Iterable


class ShardwrightError(Exception):
    """A failure whose message names the cause and the remedy."""


class Killed(ShardwrightError):
    """A process got SIGKILL, and not from us."""

    def __init__(self, who: str) -> None:
        super().__init__(who)
        self.who = who

    def __str__(self) -> str:
        return f"{self.who} was killed, as the kernel does when memory runs out."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or all of them when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."


def disk_full(path: object) -> str:
    return (
        f"The disk is full{f' at {path}' if path else ''}. Free some space (see `shardwright store "
        "prune`) or choose another `store`, then repeat the command: finished work is kept."
    )


def describe(error: BaseException) -> str:
    """The line that stands for an exception on the console."""
    if isinstance(error, ShardwrightError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(error.filename2 or error.filename)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error}"
