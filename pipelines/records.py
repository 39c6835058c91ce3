"""The record of a run: its `result.json`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from shardwright.system import files

RESULT = "result.json"

_SECRET_NAME = re.compile(r"(TOKEN|KEY|PASS|AUTH)$|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 12


@dataclass
class StageRecord:
    status: Literal["ran", "cached", "skipped", "failed"]
    seconds: float = 0.0
    peak_rss_bytes: int = 0
    peak_process_rss_bytes: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None
    artifact: Path | None = None
    digest: str | None = None
    needs: tuple[str, ...] = ()
    memory_timeline: list[tuple[float, int]] = field(default_factory=list)
    """Seconds since the stage's processes started, and the sum of their resident memory then."""


@dataclass(frozen=True)
class Origin:
    """How a run was asked for."""

    directory: Path | None = None
    """The working folder, which the config's paths are relative to."""
    search: tuple[Path, ...] = ()
    overrides: tuple[str, ...] = ()
    choices: dict[str, str] = field(default_factory=dict)
    """The option of each config group."""
    sweep: str | None = None
    """The same for all the jobs of one command."""
    job: int | None = None


@dataclass(frozen=True)
class Source:
    name: str
    revision: str


@dataclass
class RunRecord:
    format: Literal[1] = 1
    status: Literal["ok", "failed", "running"] = "running"
    error: str | None = None
    engine: Path | None = None
    export: Path | None = None
    stages: dict[str, StageRecord] = field(default_factory=dict)
    started: str | None = None
    origin: Origin = field(default_factory=Origin)
    config: dict[str, Any] = field(default_factory=dict)
    source: Source | None = None
    seeds: dict[str, int] = field(default_factory=dict)
    memory_budget_bytes: int | None = None
    hardware: dict[str, str] = field(default_factory=dict)
    software: dict[str, str] = field(default_factory=dict)
    packages: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """The digests of the stages' `files`, by STAGE/NAME."""
    weights: dict[str, str] = field(default_factory=dict)
    """The digests of the tensor files that the stages wrote, by STAGE/NAME."""

    def save(self, folder: Path) -> None:
        """A key from the environment is written as its name, wherever it has got to."""
        text = msgspec.json.encode(self, enc_hook=str)
        for name, value in os.environ.items():
            if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name) and value.isprintable():
                text = _replace_in_strings(text, value, f"${{oc.env:{name}}}")
        files.write_json(folder / RESULT, msgspec.Raw(text))

    def metrics(self, stage: str) -> dict[str, Any]:
        return self.stages[stage].metrics if stage in self.stages else {}


def _replace_in_strings(text: bytes, old: str, new: str) -> bytes:
    """In the values of some JSON. Its keys and its numbers stay as they are."""

    def replace(found: re.Match[bytes]) -> bytes:
        value: str = msgspec.json.decode(found[1])
        return found[0] if found[2] else msgspec.json.encode(value.replace(old, new))

    held = msgspec.json.encode(old)[1:-1] in text
    return re.sub(rb'("(?:[^"\\]|\\.)*")(:?)', replace, text) if held else text
