"""An engine's folder: where its files are, and opening it after checking them."""

from pathlib import Path

import msgspec

from shardwright.engines.manifest import Manifest
from shardwright.engines.upgrade import FORMAT, upgrade
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

MANIFEST = "engine.json"
TOKENIZER = "tokenizer"

_REMEDY = "Delete the engine's folder and build it again."


def rank_folder(engine: Path, rank: int) -> Path:
    return engine / f"rank-{rank}"


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise ShardwrightError(
            f"{folder} is not an engine: it has no {MANIFEST}. Build one with `output={folder}`."
        )
    path = folder / MANIFEST
    try:
        values = files.read_manifest(path, dict)
    except ShardwrightError as error:
        raise ShardwrightError(f"{error} {_REMEDY}") from None
    if isinstance(version := values.get("format"), int) and version > FORMAT:
        raise ShardwrightError(f"{path} has format {version}. Upgrade Shardwright to open it.")
    try:
        return msgspec.convert(upgrade(values), Manifest)
    except (msgspec.ValidationError, LookupError, TypeError) as error:
        raise ShardwrightError(f"{path} is damaged ({error}). {_REMEDY}") from None


def open_manifest(folder: Path) -> Manifest:
    """The manifest of an engine whose files are all as they were built."""
    manifest = read_manifest(folder)
    if name := files.outside(manifest.files):
        raise ShardwrightError(f"{folder / MANIFEST} points outside its folder ({name}).")
    if name := files.damaged(folder, manifest.files):
        raise ShardwrightError(f"{folder / name} is missing or damaged. {_REMEDY}")
    return manifest
