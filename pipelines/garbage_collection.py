"""What a store holds, what of it is still wanted, and checking or deleting that."""

import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from shardwright.pipelines.store import MANIFEST, Artifact, Slot
from shardwright.system import files, locks
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance

State = Literal["running", "engine", "unused", "unfinished", "stale", "damaged", "foreign"]

_KEY = "[0-9a-f]{32}"
_DRAFT_PARTS = {"files", "journal", "scratch", "writers.lock"}


@dataclass
class Entry:
    """An artifact, or the draft of one."""

    slot: Slot
    path: Path
    contents: dict[str, os.stat_result]
    state: State
    artifact: Artifact | None = None
    problem: str | None = None

    @property
    def stage(self) -> str:
        return self.path.parent.name

    @property
    def is_draft(self) -> bool:
        return self.path != self.slot.path

    @cached_property
    def identity(self) -> tuple[str, str | None]:
        return self.stage, self.artifact.digest if self.artifact else None

    @property
    def inputs(self) -> set[tuple[str, str]]:
        return set(self.artifact.manifest.inputs.items()) if self.artifact else set()

    @property
    def size(self) -> int:
        return sum(status.st_size for status in self.contents.values())


def entries(store: Path, weights_stage: str) -> list[Entry]:
    """Everything of ours in a store. What follows from `weights_stage` goes with its engine."""
    folders = [path for path in _named(store, rf"{_KEY}(\.draft)?") if path.is_dir()]
    found = [entry for entry in map(_entry, folders) if entry]
    for entry in _behind_engines(found, weights_stage):
        if entry.state in ("unused", "stale"):
            entry.state = "engine"
    for entry in found:
        if entry.state != "foreign" and not all(map(locks.clear, _locks(entry.slot))):
            entry.state = "running"
    return found


def unfinished_bytes(store: Path) -> int:
    """What the drafts hold, which other runs may be changing."""
    drafts = _named(store, rf"{_KEY}\.draft")
    return sum(one.st_size for draft in drafts for one in _contents(draft / "files").values())


def verify(entry: Entry, advance: Advance) -> str | None:
    """Read every byte of an artifact, and say what is wrong with it."""
    if entry.artifact is None:
        return entry.problem
    with locks.held(entry.slot.users, "waiting for prune", shared=True):
        if not entry.path.exists():
            return None
        try:
            records = entry.slot.read().manifest.files
        except ShardwrightError as error:
            return str(error)
        problems = [
            _verify_file(entry.path / name, kept, advance) for name, kept in records.items()
        ]
    return " ".join(filter(None, problems)) or None


def remove(entry: Entry) -> bool:
    """Delete an entry, unless a run has begun to use it.

    The manifest goes last, so that what a kill leaves is still known as ours.
    """
    with contextlib.ExitStack() as held:
        if not all(held.enter_context(locks.attempt(lock)) for lock in _locks(entry.slot)):
            return False
        if entry.is_draft:
            entry.slot.staging.discard()
        elif entry.path.exists():
            for name in entry.contents.keys() - {MANIFEST}:
                (entry.path / name).unlink(missing_ok=True)
            shutil.rmtree(entry.path)
    return not entry.path.exists()


def freed_bytes(removed: Sequence[Entry]) -> int:
    """A file frees its space only when its last link goes."""
    statuses = [status for entry in removed for status in entry.contents.values()]
    links = Counter(status.st_ino for status in statuses)
    last = {one.st_ino: one.st_size for one in statuses if links[one.st_ino] >= one.st_nlink}
    return sum(last.values())


def clear_locks(store: Path) -> None:
    """Delete the lock files of dead runs."""
    for path in _named(store, rf"{_KEY}\.(lock|use|gate|census)"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file() and not path.stat().st_size:
                locks.clear(path)


def _named(store: Path, pattern: str) -> Iterator[Path]:
    """The paths STORE/STAGE/NAME whose name fits. Links are never followed."""
    for folder in sorted(store.glob("*")):
        if folder.is_dir() and not folder.is_symlink() and os.access(folder, os.R_OK | os.X_OK):
            paths = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))
            yield from (path for path in paths if not path.is_symlink())


def _locks(slot: Slot) -> tuple[Path, ...]:
    return slot.users, slot.maker


def _entry(path: Path) -> Entry | None:
    slot, contents = Slot(path.with_suffix("")), _contents(path)
    if path != slot.path:
        ours = {Path(name).parts[0] for name in contents} <= _DRAFT_PARTS
        return Entry(slot, path, contents, "unfinished") if ours else None
    if MANIFEST not in contents:
        return None
    try:
        artifact = slot.read()
    except ShardwrightError as error:
        return Entry(slot, path, contents, "damaged", problem=str(error))
    return Entry(slot, path, contents, _state(artifact, contents), artifact)


def _state(artifact: Artifact, contents: Mapping[str, os.stat_result]) -> State:
    if contents.keys() - artifact.manifest.files.keys() - {MANIFEST}:
        return "foreign"
    with contextlib.suppress(FileNotFoundError):
        if not files.damaged(artifact.path, artifact.manifest.files):
            return "stale" if artifact.changed_source() else "unused"
    return "damaged"


def _contents(folder: Path) -> dict[str, os.stat_result]:
    contents = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                contents[path.relative_to(folder).as_posix()] = path.lstat()
    return contents


def _behind_engines(found: Sequence[Entry], weights_stage: str) -> list[Entry]:
    """An engine shows as hard links from outside the store, wherever it has been moved."""
    links = Counter(status.st_ino for entry in found for status in entry.contents.values())
    linked = [
        entry
        for entry in found
        if any(status.st_nlink > links[status.st_ino] for status in entry.contents.values())
    ]
    weights = {entry.identity for entry in linked if entry.stage == weights_stage}
    kept = {entry.path: entry for entry in linked}
    kept |= {entry.path: entry for entry in found if entry.inputs & weights}
    newest = list(kept.values())
    while needed := {identity for entry in newest for identity in entry.inputs}:
        newest = [entry for entry in found if entry.identity in needed and entry.path not in kept]
        kept |= {entry.path: entry for entry in newest}
    return list(kept.values())


def _verify_file(path: Path, record: files.FileRecord, advance: Advance) -> str | None:
    advance(record.size)
    if not path.is_file():
        return f"{path} is missing."
    if files.file_digest(path) == record.digest:
        return None
    # Runs and engines trust a file whose size and time are as recorded. Now they will read it.
    os.utime(path)
    return f"{path} is damaged."
