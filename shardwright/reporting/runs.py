"""Finding and reading the records of past runs."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from shardwright.pipelines.records import RESULT
from shardwright.reporting.record import BuildRecord
from shardwright.system import credentials, files
from shardwright.system.errors import ShardwrightError
from shardwright.system.redaction import Secrets


@dataclass(frozen=True)
class Run:
    folder: Path
    record: BuildRecord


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
    values = files.read_json(path, dict)
    if not values.keys() >= {"format", "status", "stages"}:
        raise ShardwrightError(f"{path} is not the record of a Shardwright run.")
    text = msgspec.json.encode(_written_out(values).redact(values))
    return Run(folder, files.parse_json(text, BuildRecord, str(path)))


def _written_out(record: dict[str, Any]) -> Secrets:
    """Version 0.2.0 recorded a token that was typed as a setting. No report may repeat it."""
    found = {
        value: key for key, value in credentials.find([record.get("origin"), record.get("config")])
    }
    variables: dict[str, str] = {}
    for value, key in found.items():
        name = re.sub(r"\W", "_", key.rpartition(".")[2]).upper()
        variables[f"{name}_{len(variables)}" if name in variables else name] = value
    return Secrets(variables)
