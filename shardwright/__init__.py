"""Turn an LLM checkpoint into validated per-rank inference engines, and run them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwright.pipelines.context import Context
    from shardwright.pipelines.graph import Survey
    from shardwright.runtime.engine import Engine
    from shardwright.runtime.request import Completion, Request
    from shardwright.system.errors import ShardwrightError

__all__ = ["Completion", "Context", "Engine", "Request", "ShardwrightError", "Survey"]

_HOMES = {
    "Completion": "runtime.request",
    "Context": "pipelines.context",
    "Engine": "runtime.engine",
    "Request": "runtime.request",
    "ShardwrightError": "system.errors",
    "Survey": "pipelines.graph",
}


def __getattr__(name: str) -> Any:
    # Every stage's process imports this package, and most need none of these.
    if name not in _HOMES:
        raise AttributeError(f"module 'shardwright' has no attribute '{name}'")
    from importlib import import_module

    return getattr(import_module(f"shardwright.{_HOMES[name]}"), name)
