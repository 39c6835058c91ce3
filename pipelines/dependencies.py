"""What a stage's unfinished work was made from, besides its key.

Each process journals this before it marks any work as finished. The next attempt resumes that work
only if none of it has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.pipelines import imports
from shardwright.pipelines.graph import Stage
from shardwright.pipelines.staging import StagingDir
from shardwright.system import files
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Dependencies:
    imports: dict[str, str] = field(default_factory=dict)
    """As `imports.recording` gives them."""
    watched: dict[str, str] = field(default_factory=dict)
    """The stamps of the files given to `Context.watch`, by path."""

    def save(self, staging: StagingDir) -> None:
        if self.imports or self.watched:
            snapshot = Dependencies(dict(self.imports), dict(self.watched))  # other threads add
            path = staging.journal / f"inputs-{files.value_digest(snapshot)}"
            if not path.exists():
                files.write_json(path, snapshot)


def still_hold(staging: StagingDir, stage: Stage, search: Sequence[Path]) -> bool:
    """Whether the work that earlier attempts finished is still good."""
    try:
        entries = _journaled(staging)
    except ShardwrightError:  # an entry was torn by a power cut
        return False
    return not any(
        imports.first_changed(entry.imports, stage, search)
        or any(files.stamp(Path(path)) != stamp for path, stamp in entry.watched.items())
        for entry in entries
    )


def all_imports(staging: StagingDir) -> dict[str, str]:
    """Those of the survey, and of every rank in every attempt."""
    merged: dict[str, str] = {}
    for entry in _journaled(staging):
        for module, digest in entry.imports.items():
            if merged.setdefault(module, digest) != digest:
                merged[module] = "edited during the run"  # which matches no file
    return merged


def _journaled(staging: StagingDir) -> list[Dependencies]:
    return [files.read_json(path, Dependencies) for path in staging.journal.glob("inputs-*")]
