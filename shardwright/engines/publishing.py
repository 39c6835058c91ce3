"""The `output` folder: it changes in one step, and only what is ours is ever replaced."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from shardwright.engines.folder import MANIFEST, open_manifest
from shardwright.engines.manifest import Manifest
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import FileRecord

EXPORT_MANIFEST = "shardwright.json"


@dataclass(frozen=True)
class _Listing:
    """An export's manifest, and the part of an engine's that says which files are ours."""

    format: Literal[1]
    files: dict[str, FileRecord]


@dataclass(frozen=True)
class Contents:
    """An engine whose files are still where the stages left them."""

    manifest: Manifest
    origins: dict[str, Path]

    def write(self, folder: Path) -> Path:
        records = {
            name: files.link_or_copy(self.origins[name], folder / name, record)
            for name, record in self.manifest.files.items()
        }
        files.write_manifest(folder / MANIFEST, replace(self.manifest, files=records))
        return folder

    def is_at(self, output: Path) -> bool:
        try:
            return _identity(open_manifest(output)) == _identity(self.manifest)
        except ShardwrightError:
            return False


def publish_engine(contents: Contents, output: Path) -> None:
    _replace(output, None if contents.is_at(output) else contents.write)


def publish_export(source: Path, records: Mapping[str, FileRecord], output: Path) -> None:
    def write(folder: Path) -> Path:
        linked = {
            n: files.link_or_copy(source / n, folder / n, kept) for n, kept in records.items()
        }
        files.write_manifest(folder / EXPORT_MANIFEST, _Listing(1, linked))
        return folder

    present = _listed(output / EXPORT_MANIFEST)
    same = present.keys() == records.keys() and not files.damaged(output, present)
    same = same and all(present[name].digest == record.digest for name, record in records.items())
    _replace(output, None if same else write)


def check_replaceable(output: Path) -> None:
    """Refuse an output folder that holds anything but an engine or an export of ours."""
    if output.exists() and not output.is_dir():
        raise ShardwrightError(f"output={output} is a file. Choose a folder.")
    ours: set[str] = set()
    for manifest in (MANIFEST, EXPORT_MANIFEST):
        if listed := _listed(output / manifest):
            ours |= {manifest, *listed}
    if stranger := next((name for name in files.files_under(output) if name not in ours), None):
        raise ShardwrightError(
            f"output={output} holds {stranger}, which is not part of a Shardwright engine or "
            "export. Move it away or choose another folder: nothing was changed."
        )


def _replace(output: Path, write: Callable[[Path], Path] | None) -> None:
    """With nothing to write, it only clears what a killed run left."""
    output = output.resolve()
    staging = output.with_name(f".{output.name}.shardwright")
    shutil.rmtree(staging, ignore_errors=True)
    if write:
        check_replaceable(output)
        try:
            new = write(staging / "new")
        except OSError:
            shutil.rmtree(staging, ignore_errors=True)  # a full disk gets its space back
            raise
        files.replace_folder(new, output, trash=staging / "old")
        staging.rmdir()


def _listed(manifest: Path) -> dict[str, FileRecord]:
    try:
        return files.read_manifest(manifest, _Listing).files
    except ShardwrightError:
        return {}


def _identity(manifest: Manifest) -> str:
    digests = {name: record.digest for name, record in manifest.files.items()}
    return files.value_digest([replace(manifest, files={}), digests])
