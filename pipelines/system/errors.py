"""Errors that are shown to the user as one message, with no traceback."""

import difflib
import errno
from collections.abc import Iterable


class ShardwrightError(Exception):
    """A failure whose message names the cause and the remedy."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Name the choice nearest to a mistyped word, or all of them when none is near."""
    options = sorted(choices)
    nearest = difflib.get_close_matches(word, options, n=1, cutoff=0.5)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."


def describe(error: BaseException) -> str:
    """The line that stands for an exception on the console."""
    if isinstance(error, ShardwrightError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            "The disk is full. Free some space or choose another `store`, then repeat the "
            "command: finished work is kept."
        )
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{type(error).__name__}: {error}"
