"""Errors that are shown to the user as one message, with no traceback."""

import difflib
import errno
import re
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


def nearest(word: str, choices: Iterable[str]) -> list[str]:
    """The choices that `word` abbreviates, or else the one that it is a typo of.

    Other digits or another first letter make another word: h100 is no typo of h200.
    """
    word = word.lower()
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    if word in by_lower_case:
        return [by_lower_case[word]]
    alike = [name for name in by_lower_case if name[:1] == word[:1]]
    close = [name for name in alike if re.match(rf"{re.escape(word)}(?!(?<=\d)\d)", name)]
    if not close:
        alike = [name for name in alike if re.findall(r"\d+", name) == re.findall(r"\d+", word)]
        close = difflib.get_close_matches(word, alike, n=1, cutoff=0.75)
    return [by_lower_case[name] for name in close]


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Name the choice that a mistyped word must have meant, or else list them."""
    options = sorted(choices)
    close = nearest(word, options)
    if len(close) == 1:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(close or options)}."


def disk_full(path: object) -> str:
    return (
        f"The disk is full{f' at {path}' if path else ''}. Free some space and repeat the "
        "command: finished work is kept, also by `shardwright store prune`."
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
