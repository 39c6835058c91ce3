"""Finding and reading the records of past runs."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from shardwright.pipelines.records import RESULT, Origin, RunRecord, Source
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

T = TypeVar("T")

_MAX_YAML_BYTES = 4 << 20


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord


def folders_under(top: Path) -> Iterator[Path]:
    """The run folders at or below a folder, with job 2 before job 10."""
    for folder, below, names in os.walk(top):
        below.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))
        if RESULT in names:
            yield Path(folder)


def read(folder: Path) -> Run:
    path = folder / RESULT
    if not path.is_file():
        raise ShardwrightError(f"{folder} is not a run's folder: it has no {RESULT}.")
    if not files.read_json(path, dict).keys() >= {"format", "status", "stages"}:
        raise ShardwrightError(f"{path} is not the record of a Shardwright run.")
    record = files.read_json(path, RunRecord)
    if record.started is None and (folder / ".hydra").is_dir():
        _complete(record, folder / ".hydra")
    return Run(folder, record)


def choices_of(hydra_choices: Mapping[str, Any]) -> dict[str, str]:
    return {group: option for group, option in hydra_choices.items() if "/" not in group and option}


class _Runtime(msgspec.Struct):
    cwd: str
    choices: dict[str, str | None]


def _complete(record: RunRecord, kept: Path) -> None:
    """A record that has only its stages gets the rest from the files that Hydra keeps."""
    record.config = _read_yaml(kept / "config.yaml", dict[str, Any])
    runtime = _read_yaml(kept / "hydra.yaml", _Runtime, "hydra", "runtime")
    overrides = _read_yaml(kept / "overrides.yaml", list[str])
    directory = Path(runtime.cwd)
    record.origin = Origin(directory, (directory,), tuple(overrides), choices_of(runtime.choices))
    if revision := record.metrics("download").get("revision"):
        name = _read_yaml(kept / "config.yaml", str, "model", "source")
        local = (directory / name).is_dir()
        record.source = Source(os.path.abspath(directory / name) if local else name, str(revision))


def _read_yaml(path: Path, kind: type[T], *keys: str) -> T:
    try:
        value = yaml.safe_load(files.read_text(path, _MAX_YAML_BYTES))
        for key in keys:
            value = value[key]
        return msgspec.convert(value, kind)
    except (yaml.YAMLError, RecursionError, KeyError, TypeError, msgspec.ValidationError):
        raise ShardwrightError(f"{path} is damaged.") from None
