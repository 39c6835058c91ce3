"""An artifact in the making, with the journal that lets an interrupted stage resume."""

import contextlib
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from shardwright.system import files, locks
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import FileRecord

T = TypeVar("T")


@dataclass(frozen=True)
class FinishedFile:
    name: str
    record: FileRecord
    result: Any = None


@dataclass(frozen=True)
class FinishedRank:
    files: list[str]
    metrics: dict[str, Any]
    watched: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StagingDir:
    path: Path

    @property
    def files(self) -> Path:
        return self.path / "files"

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def scratch(self) -> Path:
        return self.path / "scratch"

    def writing(self) -> AbstractContextManager[None]:
        """Held by each process of an attempt. Those on other hosts take a while to die."""
        return locks.held(self._writers, f"waiting for {self.path}", shared=True)

    def open(self) -> None:
        """Get ready for an attempt: keep what earlier ones finished, and delete the rest."""
        with locks.held(self._writers, "waiting for the processes of an earlier run to end"):
            self._drop_unfinished()
            for folder in (self.files, self.journal, self.scratch):
                folder.mkdir(exist_ok=True)

    def tidy(self) -> None:
        """Give back the disk that a failed attempt's unfinished files take."""
        with contextlib.suppress(OSError), locks.attempt(self._writers) as idle:
            if idle:
                self._drop_unfinished()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def finish_file(self, name: str, result: Any = None) -> None:
        files.flush(self.files / name)
        entry = FinishedFile(name, FileRecord.of(self.files / name), result)
        files.write_json(self._entry(name), entry)

    def finished_file(self, name: str) -> FinishedFile | None:
        return _read(self._entry(name), FinishedFile) if (self.files / name).exists() else None

    def finished_files(self) -> dict[str, FileRecord]:
        entries = map(self.finished_file, files.files_under(self.files))
        return {entry.name: entry.record for entry in entries if entry}

    def finish_rank(self, rank: int, result: FinishedRank) -> None:
        files.write_json(self.journal / f"rank-{rank}", result)

    def finished_rank(self, rank: int) -> FinishedRank | None:
        result = _read(self.journal / f"rank-{rank}", FinishedRank)
        return result if result and all(map(self.finished_file, result.files)) else None

    @property
    def _writers(self) -> Path:
        return self.path / "writers.lock"

    def _drop_unfinished(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        for name in files.files_under(self.files):
            entry = self.finished_file(name)
            if entry is None or not entry.record.matches(self.files / name):
                (self.files / name).unlink()

    def _entry(self, name: str) -> Path:
        return self.journal / files.value_digest(name)


def _read(path: Path, kind: type[T]) -> T | None:
    """A journal entry. One that is absent, or was torn by a power cut, means unfinished work."""
    try:
        return files.read_json(path, kind)
    except ShardwrightError:
        return None
