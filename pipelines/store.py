"""The store: artifacts by stage and key, each written aside and renamed into place."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shardwright.pipelines.draft import Draft
from shardwright.pipelines.system import files
from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.files import FileRecord

log = logging.getLogger(__name__)

MANIFEST = "artifact.json"


@dataclass(frozen=True)
class Manifest:
    format: Literal[1]
    files: dict[str, FileRecord]
    metrics: dict[str, Any]
    watched: dict[str, str]
    """Stamps of the files outside the store that this artifact stands for, by path."""


@dataclass(frozen=True)
class Artifact:
    """A finished stage's folder."""

    path: Path
    manifest: Manifest

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest.metrics

    @property
    def digest(self) -> str:
        contents = {name: record.digest for name, record in self.manifest.files.items()}
        return files.value_digest([contents, self.metrics])

    def changed_source(self) -> str | None:
        """A watched file that is no longer what it was when the artifact was made."""
        watched = self.manifest.watched.items()
        return next((path for path, stamp in watched if files.stamp(Path(path)) != stamp), None)


@dataclass(frozen=True)
class Slot:
    """The place in the store of one stage's output for one key."""

    path: Path

    @classmethod
    def of(cls, store: Path, stage: str, key: str) -> "Slot":
        return cls(store / stage / key)

    @property
    def draft(self) -> Draft:
        return Draft(self.path.with_suffix(".draft"))

    def find(self) -> Artifact | None:
        """The artifact, if it is there, undamaged and not stale."""
        try:
            artifact = Artifact(self.path, files.read_json(self.path / MANIFEST, Manifest))
        except ShardwrightError:
            return None
        unsound = files.damaged(self.path, artifact.manifest.files) or artifact.changed_source()
        return None if unsound else artifact

    def commit(self, metrics: dict[str, Any], watched: dict[str, str]) -> Artifact:
        draft = self.draft
        manifest = Manifest(1, draft.finished_files(), metrics, watched)
        files.write_json(draft.files / MANIFEST, manifest)
        files.flush(draft.files / MANIFEST)
        for folder in {(draft.files / name).parent for name in [*manifest.files, MANIFEST]}:
            files.flush(folder)
        files.replace_folder(draft.files, self.path, trash=draft.scratch / "replaced")
        shutil.rmtree(draft.path)
        return Artifact(self.path, manifest)


@contextmanager
def locked(path: Path, what: str) -> Iterator[None]:
    """Hold a name in the store. The kernel releases the lock if the process dies."""
    import filelock  # slow to import, and only the parent locks

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        log.warning("%s: waiting for another run", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
