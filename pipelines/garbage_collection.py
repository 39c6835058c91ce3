"""What a store holds, what of it is still wanted, and checking or deleting that."""

import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from shardwright.pipelines.store import MANIFEST, SHARED, Artifact, ArtifactDir, Pins
from shardwright.system import files, locks
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance

State = Literal["running", "published", "unfinished", "unused", "stale", "damaged", "foreign"]

_KEY = "[0-9a-f]{32}"
_STAGING_PARTS = {"files", "journal", "scratch", "writers.lock"}


@dataclass
class StoreItem:
    """An artifact, the staging folder of one, or a file of a shared cache."""

    kind: Literal["artifact", "staging", "cache"]
    path: Path
    contents: dict[str, os.stat_result]
    state: State
    artifact: Artifact | None = None
    problem: str | None = None

    @property
    def stage(self) -> str:
        """For a cache's file, the name of the cache."""
        return self.path.parent.name

    @property
    def directory(self) -> ArtifactDir:
        return ArtifactDir(self.path.with_suffix(""))

    @cached_property
    def identity(self) -> tuple[str, str | None]:
        return self.stage, self.artifact.digest if self.artifact else None

    @property
    def inputs(self) -> set[tuple[str, str]]:
        return set(self.artifact.manifest.inputs.items()) if self.artifact else set()

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.contents.values())


def scan(store: Path, caches: Mapping[str, str]) -> list[StoreItem]:
    """Everything of ours in a store. `caches` has the stage that fills each shared cache."""
    stages = sorted(store.glob("*"))
    paths = (path for stage in stages for path in _in_folder(stage, rf"{_KEY}(\.draft)?"))
    items = [item for item in map(_read_folder, filter(Path.is_dir, paths)) if item]
    for item in _behind_outputs(items):
        if item.state in ("unused", "stale"):
            item.state = "published"
    pinned = Pins.directories(store)
    for item in items:
        if item.state != "foreign" and not all(map(locks.clear, _locks(item))):
            item.state = "running"
        elif item.state in ("unused", "stale") and item.directory in pinned:
            item.state = "unfinished"
    for cache, stage in caches.items():
        attempts = {item.state for item in items if item.kind == "staging" and item.stage == stage}
        state: State = "unused"
        if attempts:
            state = "running" if "running" in attempts else "unfinished"
        for path in _in_folder(store / SHARED / cache, rf"{_KEY}\.(?!lock$)\w+"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file():
                    items.append(StoreItem("cache", path, {path.name: path.stat()}, state))
    return items


def verify(item: StoreItem, advance: Advance) -> str | None:
    """Read every byte of an artifact, and say what is wrong with it."""
    if item.artifact is None:
        return item.problem
    with locks.held(item.directory.users, "waiting for prune", shared=True):
        if not item.path.exists():
            return None
        try:
            records = item.directory.read().manifest.files
        except ShardwrightError as error:
            return str(error)
        problems = [_verify_file(item.path / name, kept, advance) for name, kept in records.items()]
    return " ".join(filter(None, problems)) or None


def remove(item: StoreItem) -> bool:
    """Delete an item, unless a run has begun to use it.

    The manifest goes last, so that what a kill leaves is still known as ours.
    """
    with _unless_in_use(item) as idle:
        if not idle:
            return False
        if item.kind == "cache":
            item.path.unlink(missing_ok=True)
        elif item.kind == "staging":
            item.directory.staging.discard()
        elif item.path.exists():
            for name in item.contents.keys() - {MANIFEST}:
                (item.path / name).unlink(missing_ok=True)
            shutil.rmtree(item.path)
    return not item.path.exists()


def trim(item: StoreItem) -> None:
    """Delete the half-written files of a staging folder, and keep the finished ones."""
    with _unless_in_use(item) as idle:
        if idle and item.path.exists():
            item.directory.staging.tidy()


def freed_bytes(removed: Sequence[StoreItem]) -> int:
    """A file frees its space only when its last link goes."""
    statuses = [status for item in removed for status in item.contents.values()]
    links = Counter(status.st_ino for status in statuses)
    last = {one.st_ino: one.st_size for one in statuses if links[one.st_ino] >= one.st_nlink}
    return sum(last.values())


def clear_leftovers(store: Path, caches: Iterable[str]) -> None:
    """Delete the lock files of dead runs, and the pins of what is gone."""
    for folder in (*store.glob("*"), *(store / SHARED / cache for cache in caches)):
        for path in _in_folder(folder, rf"{_KEY}\.(lock|use|gate|census)"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.stat().st_size:
                    locks.clear(path)
    Pins.drop_dangling(store)


def _in_folder(folder: Path, pattern: str) -> list[Path]:
    """The paths whose name fits. Links are never followed."""
    if not folder.is_dir() or folder.is_symlink() or not os.access(folder, os.R_OK | os.X_OK):
        return []
    paths = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
    return [path for path in paths if not path.is_symlink()]


def _locks(item: StoreItem) -> tuple[Path, ...]:
    return item.directory.users, item.directory.maker


@contextlib.contextmanager
def _unless_in_use(item: StoreItem) -> Iterator[bool]:
    with contextlib.ExitStack() as held:
        yield all(held.enter_context(locks.attempt(lock)) for lock in _locks(item))


def _read_folder(path: Path) -> StoreItem | None:
    contents = files.statuses_under(path)
    if path.suffix:
        is_ours = {Path(name).parts[0] for name in contents} <= _STAGING_PARTS
        return StoreItem("staging", path, contents, "unfinished") if is_ours else None
    if MANIFEST not in contents:
        return None
    try:
        artifact = ArtifactDir(path).read()
    except ShardwrightError as error:
        return StoreItem("artifact", path, contents, "damaged", problem=str(error))
    return StoreItem("artifact", path, contents, _state(artifact, contents), artifact)


def _state(artifact: Artifact, contents: Mapping[str, os.stat_result]) -> State:
    if contents.keys() - artifact.manifest.files.keys() - {MANIFEST}:
        return "foreign"
    with contextlib.suppress(FileNotFoundError):
        if not files.damaged(artifact.path, artifact.manifest.files):
            return "stale" if artifact.changed_source() else "unused"
    return "damaged"


def _behind_outputs(items: Sequence[StoreItem]) -> list[StoreItem]:
    """The artifacts that an output links to, those that were made from them, and all their inputs.

    An output shows as hard links from outside the store, wherever it has been moved.
    """
    links = Counter(status.st_ino for item in items for status in item.contents.values())
    linked = [
        item
        for item in items
        if any(status.st_nlink > links[status.st_ino] for status in item.contents.values())
    ]
    # Only the last of a chain counts: much that was made from an early one is in no output.
    last = {item.identity for item in linked}.difference(*(item.inputs for item in linked))
    kept = {item.path: item for item in linked}
    kept |= {item.path: item for item in items if item.inputs & last}
    newest = list(kept.values())
    while needed := {identity for item in newest for identity in item.inputs}:
        newest = [item for item in items if item.identity in needed and item.path not in kept]
        kept |= {item.path: item for item in newest}
    return list(kept.values())


def _verify_file(path: Path, record: files.FileRecord, advance: Advance) -> str | None:
    advance(record.size)
    if not path.is_file():
        return f"{path} is missing."
    if files.file_digest(path) == record.digest:
        return None
    # Readers trust a file whose size and mtime are as recorded. Now they will read it.
    os.utime(path)
    return f"{path} is damaged."
