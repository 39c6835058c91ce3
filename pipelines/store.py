"""The store: artifacts by stage and key, each written aside and renamed into place."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardwright.pipelines.staging import StagingDir
from shardwright.system import files, locks, renaming
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.files import FileRecord

MANIFEST = "artifact.json"
SHARED = "shared"
"""The store's folder of caches that belong to no one artifact, as SHARED/CACHE/KEY.KIND."""
PINS = ".pins"
"""The store's folder of the pins of unfinished runs."""


@dataclass(frozen=True)
class ArtifactManifest:
    format: Literal[1]
    files: dict[str, FileRecord]
    metrics: dict[str, Any]
    watched: dict[str, str]
    """Stamps of the files outside the store that this artifact stands for, by path."""
    inputs: dict[str, str] = field(default_factory=dict)
    """The digests of the artifacts that it was made from, by stage."""
    imports: dict[str, str] = field(default_factory=dict)
    """The digests of the modules that a user's stage imported."""


@dataclass(frozen=True)
class Artifact:
    """A finished stage's folder."""

    path: Path
    manifest: ArtifactManifest

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest.metrics

    @property
    def digest(self) -> str:
        contents = {name: record.digest for name, record in self.manifest.files.items()}
        return files.value_digest([contents, self.metrics])

    def damaged(self) -> str | None:
        """A file that is not as it was written. The manifest's mtime is that of the last check."""
        checked_ns = (self.path / MANIFEST).stat().st_mtime_ns
        return files.damaged(self.path, self.manifest.files, checked_ns)

    def mark_checked(self) -> None:
        with contextlib.suppress(OSError):  # then the next check only takes longer
            os.utime(self.path / MANIFEST)

    def changed_source(self) -> str | None:
        """A watched file that is no longer what it was when the artifact was made."""
        watched = self.manifest.watched.items()
        return next((path for path, stamp in watched if files.stamp(Path(path)) != stamp), None)


@dataclass(frozen=True)
class ArtifactDir:
    """The place in the store of one stage's output for one key."""

    path: Path

    @classmethod
    def of(cls, store: Path, stage: str, key: str) -> "ArtifactDir":
        return cls(store / stage / key)

    @property
    def staging(self) -> StagingDir:
        return StagingDir(self.path.with_suffix(".draft"))

    @property
    def users(self) -> Path:
        """The lock that every run shares for as long as it may read this artifact."""
        return self.path.with_suffix(".use")

    @property
    def maker(self) -> Path:
        """The lock of the one run that may write it."""
        return self.path.with_suffix(".lock")

    def read(self) -> Artifact:
        """The artifact as its manifest describes it. Its files are not looked at."""
        manifest = files.read_manifest(self.path / MANIFEST, ArtifactManifest)
        if name := files.outside(manifest.files):
            raise ShardwrightError(f"{self.path / MANIFEST} points outside its folder ({name}).")
        return Artifact(self.path, manifest)

    def find(self) -> Artifact | None:
        """The artifact, if it is there, undamaged and not stale."""
        try:
            artifact = self.read()
            if artifact.changed_source() or artifact.damaged():
                return None
        except (ShardwrightError, FileNotFoundError):  # another run may be replacing it
            return None
        artifact.mark_checked()
        return artifact

    def commit(
        self,
        metrics: dict[str, Any],
        watched: dict[str, str],
        inputs: dict[str, str],
        imports: dict[str, str],
    ) -> Artifact:
        staging = self.staging
        manifest = ArtifactManifest(1, staging.finished_files(), metrics, watched, inputs, imports)
        files.write_manifest(staging.files / MANIFEST, manifest)
        for folder in {(staging.files / name).parent for name in [*manifest.files, MANIFEST]}:
            files.flush(folder)
        renaming.replace_folder(staging.files, self.path, aside=staging.scratch / "replaced")
        shutil.rmtree(staging.path)
        return Artifact(self.path, manifest)

    def tidy(self) -> None:
        """Beside a finished artifact, clear the lock and the staging folder of a killed run."""
        if self.maker.exists() or self.staging.path.exists():
            with locks.attempt(self.maker) as abandoned:
                if abandoned:
                    self.staging.discard()


class Pins:
    """The artifacts of a run, which `store prune` keeps until that pipeline has run to its end.

    A pin is an empty file, PINS/PIPELINE.STAGE.KEY. It is made before the stage's work begins, so
    neither a kill nor a full disk can leave finished work without one.
    """

    def __init__(self, store: Path, stages: object) -> None:
        self._folder = store / PINS
        self._pipeline = files.value_digest(stages)
        self._pins: list[Path] = []

    def add(self, directory: ArtifactDir) -> None:
        stage, key = directory.path.parent.name, directory.path.name
        pin = self._folder / f"{self._pipeline}.{stage}.{key}"
        self._folder.mkdir(exist_ok=True)
        if not pin.exists():
            pin.touch()
        self._pins.append(pin)

    def release(self) -> None:
        for pin in self._pins:
            pin.unlink(missing_ok=True)

    def staged_bytes(self) -> int:
        """What earlier attempts at this pipeline have written of its unfinished stages."""
        pinned = _pinned(self._folder, self._pipeline).values()
        staged = (files.statuses_under(directory.staging.files) for directory in pinned)
        return sum(status.st_size for statuses in staged for status in statuses.values())

    @staticmethod
    def directories(store: Path) -> set[ArtifactDir]:
        return set(_pinned(store / PINS).values())

    @staticmethod
    def drop_dangling(store: Path) -> None:
        for pin, directory in _pinned(store / PINS).items():
            if not any(map(Path.exists, (directory.path, directory.staging.path, directory.users))):
                pin.unlink(missing_ok=True)


def _pinned(folder: Path, pipeline: str = "[0-9a-f]" * 32) -> dict[Path, ArtifactDir]:
    """What each pin of one pipeline, or of any, stands for."""
    parts = {pin: pin.name.split(".") for pin in folder.glob(f"{pipeline}.*.*")}
    return {pin: ArtifactDir.of(folder.parent, part[1], part[2]) for pin, part in parts.items()}


@contextlib.contextmanager
def explaining_permissions(store: Path) -> Iterator[None]:
    """Add the remedy when a store cannot be used, which is usually because it is another user's."""
    try:
        if store.is_dir():
            next(store.iterdir(), None)  # glob would take an unreadable store for an empty one
        yield
    except OSError as error:
        path = Path(str(error.filename))
        is_denied = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
        if not (is_denied and (path.is_relative_to(store) or store.is_relative_to(path))):
            raise
        raise ShardwrightError(
            f"{describe(error)} Use a store of your own, with store=DIR or SHARDWRIGHT_STORE. To "
            f"share {store}, its owner gives it to a common group with `chgrp -R` and `chmod -R "
            "g+rwXs`, and every user builds with `umask 002`."
        ) from None


def locked(path: Path, what: str) -> AbstractContextManager[None]:
    """Hold the exclusive lock on a path in the store."""
    return locks.held(path.with_suffix(".lock"), f"{what}: waiting for another run")
