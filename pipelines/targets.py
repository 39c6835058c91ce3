"""Finding the code that a stage names."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.system.errors import ShardwrightError, suggestion


def source_of(target: str, search: Sequence[Path]) -> Path:
    """The file that defines a target. Nothing is imported: the module may pull in torch."""
    module = target.rpartition(".")[0]
    top = module.partition(".")[0]
    spec = find_spec(top) or PathFinder.find_spec(top, [str(folder) for folder in search])
    if (file := module_file(module, spec)) is None:
        raise ShardwrightError(
            f"_target_ '{target}': there is no module '{module}'. Install it, or put it beside "
            "the recipe or in the working folder."
        )
    return file


def module_file(module: str, top: ModuleSpec | None) -> Path | None:
    """The file of a dotted module, given the spec of its top-level package."""
    spec = top
    for part in module.split(".")[1:]:
        if not (spec and spec.submodule_search_locations):
            return None
        # A bare name keeps a namespace package from looking for its unimported parent.
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return Path(spec.origin) if spec and spec.origin else None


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
