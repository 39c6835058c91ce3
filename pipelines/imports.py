"""The modules that a user's stage really imports, so that an edit to one makes it run again.

A record maps each module to the digest of its file. It holds the module's name, or else its path
from the stage's own file, so that it also fits another checkout of the same code.
"""

import importlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shardwright.pipelines import targets
from shardwright.pipelines.graph import Stage
from shardwright.system import files

_MISSING = "missing"
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@contextmanager
def recording(stage: Stage, search: Sequence[Path]) -> Iterator[dict[str, str]]:
    """The record, which grows with each import in the block. It stays empty with a `version`.

    Afterwards the user's modules are unloaded, so that the next block sees their imports too.
    """
    if stage.version:
        yield {}
        return
    importlib.invalidate_caches()
    recorder = _Recorder(_Locator(stage, search))
    path_before, modules_before = list(sys.path), set(sys.modules)
    sys.meta_path.append(recorder)
    try:
        with _hooked_loaders(recorder):
            yield recorder.digests
    finally:
        sys.meta_path.remove(recorder)
        sys.path[:] = path_before
        unloaded = recorder.user_packages - recorder.native_packages
        for name in sys.modules.keys() - modules_before:
            if name.partition(".")[0] in unloaded:
                del sys.modules[name]


def first_changed(record: Mapping[str, str], stage: Stage, search: Sequence[Path]) -> str | None:
    """A module that is no longer what the record says. Nothing is imported."""
    if not record:
        return None
    importlib.invalidate_caches()
    locator = _Locator(stage, search)
    return next((key for key in record if _digest(locator.file_of(key)) != record[key]), None)


class _Locator:
    """From a record's key to a file and back, with sys.path as it was before the stage ran."""

    def __init__(self, stage: Stage, search: Sequence[Path]) -> None:
        self._path = [*sys.path, *map(str, search)]
        self._folder = targets.source_of(stage.target, search).parent

    def file_of(self, key: str) -> Path | None:
        if "/" in key:
            return Path(os.path.abspath(self._folder / key))
        return targets.module_file(key, PathFinder.find_spec(key.partition(".")[0], self._path))

    def key_of(self, module: str, file: Path) -> str:
        if self.file_of(module) == file:
            return module
        return str(file) if _is_installed(file) else f"./{os.path.relpath(file, self._folder)}"


class _Recorder:
    def __init__(self, locator: _Locator) -> None:
        self.digests: dict[str, str] = {}
        self.user_packages: set[str] = set()
        self.native_packages: set[str] = set()
        """Those with an extension module, which cannot be loaded twice."""
        self._locator = locator
        self._started = time.time()

    def add(self, module: str, file: Path) -> None:
        key = self._locator.key_of(module, file)
        if key != module and file.stat().st_mtime > self._started:
            return  # code that the stage or a JIT compiler has just generated is not an input
        self.digests[key] = _digest(file)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last finder on sys.meta_path, this sees the optional imports that fail."""
        if self._locator.file_of(name) is None:
            self.digests.setdefault(name, _MISSING)


@contextmanager
def _hooked_loaders(recorder: _Recorder) -> Iterator[None]:
    """Hook the loaders, not the finders: a module that is loaded by its path passes no finder."""
    get_code, create_module = SourceFileLoader.get_code, ExtensionFileLoader.create_module

    def load_source(loader: SourceFileLoader, name: str) -> CodeType | None:
        file = Path(loader.path)
        if _is_users(name, file):
            recorder.add(name, file)
            recorder.user_packages.add(name.partition(".")[0])
            # A .pyc is checked by size and whole seconds, so it can outlast a quick edit.
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        if _is_installed(file) and not _is_shardwright(name):
            recorder.add(name, file)
        return get_code(loader, name)

    def load_extension(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if _is_users(spec.name, file := Path(loader.path)):
            recorder.add(spec.name, file)
            recorder.native_packages.add(spec.name.partition(".")[0])
        return create_module(loader, spec)

    with (
        _replaced(SourceFileLoader, "get_code", load_source),
        _replaced(ExtensionFileLoader, "create_module", load_extension),
    ):
        yield


@contextmanager
def _replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))


def _is_users(module: str, file: Path) -> bool:
    standard = file.is_relative_to(_STANDARD_LIBRARY)
    return not (standard or _is_installed(file) or _is_shardwright(module))


def _is_shardwright(module: str) -> bool:
    return module.partition(".")[0] == "shardwright"


def _digest(file: Path | None) -> str:
    return files.file_digest(file) if file and file.is_file() else _MISSING
