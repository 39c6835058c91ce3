"""The callbacks through which long work reports its progress."""

from collections.abc import Callable

Advance = Callable[[float], None]
"""Takes the units of work just done."""

Progress = Callable[[float], Advance]
"""Takes the total units of work, and returns the function that reports them."""
