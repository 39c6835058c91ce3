"""How long work tells its caller how far it has come."""

from collections.abc import Callable

Advance = Callable[[float], None]
"""Takes the units of work just done."""

Progress = Callable[[float], Advance]
"""Takes the units of work ahead."""
