"""The record of a run that builds a model: what `result.json` holds beyond the pipeline's own."""

from dataclasses import dataclass, field
from pathlib import Path

from shardwright.pipelines.records import RunRecord


@dataclass(frozen=True)
class ModelRevision:
    name: str
    revision: str


@dataclass
class BuildRecord(RunRecord):
    engine: Path | None = None
    export: Path | None = None
    source: ModelRevision | None = None
    weights: dict[str, str] = field(default_factory=dict)
    """The digests of the tensor files that the stages wrote, by STAGE/NAME."""
