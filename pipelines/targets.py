"""Finding the code that a stage names."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.system.errors import ShardwrightError, suggestion


def source_of(target: str, search: Sequence[Path]) -> Path:
    """The file that defines a target. Nothing is imported: the module may pull in torch."""
    module = target.rpartition(".")[0]
    top, *rest = module.split(".")
    spec = find_spec(top) or PathFinder.find_spec(top, [str(folder) for folder in search])
    for part in rest:
        if spec and spec.submodule_search_locations:
            # A bare name keeps a namespace package from looking for its unimported parent.
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        else:
            spec = None
    if spec is None or spec.origin is None:
        raise ShardwrightError(
            f"_target_ '{target}': there is no module '{module}'. Install it, or put it beside "
            "the recipe or in the working folder."
        )
    return Path(spec.origin)


def load(target: str, search: Sequence[Path]) -> Callable[..., Any]:
    module_name, _, name = target.rpartition(".")
    if find_spec(module_name.partition(".")[0]) is None:
        sys.path.extend(str(folder) for folder in search)
    module = importlib.import_module(module_name)
    if not hasattr(module, name):
        names = [other for other, value in vars(module).items() if callable(value)]
        raise ShardwrightError(f"'{module_name}' has no '{name}'. {suggestion(name, names)}")
    function: Callable[..., Any] = getattr(module, name)
    return function
