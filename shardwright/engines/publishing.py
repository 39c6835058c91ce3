"""The `output` folder: it changes in one step, and only files that we wrote are ever replaced.

A weight file is a hard link into the store, so that it is written once. Only one output may have
that link: an edit would otherwise reach the others, as root ignores modes. All else is copied.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.engines.folder import MANIFEST
from shardwright.engines.manifest import Manifest
from shardwright.system import files, locks, renaming, resources
from shardwright.system.errors import ShardwrightError
from shardwright.system.files import FileRecord
from shardwright.system.resources import format_size

EXPORT_MANIFEST = "shardwright.json"

_WEIGHTS_SUFFIX = ".safetensors"
_MODEL_CARD = re.compile(r"(README|LICEN[CS]E|NOTICE|USE_POLICY)(\.\w+)?|\.gitattributes", re.I)
"""What users add to an export before they upload it."""


@dataclass(frozen=True)
class _Listing:
    """The part of an engine's or an export's manifest, of any format, that names our files."""

    files: dict[str, FileRecord]


@dataclass(frozen=True)
class Contents:
    """An engine whose files are still where the stages left them."""

    manifest: Manifest
    origins: dict[str, Path]

    def write(self, folder: Path) -> Path:
        """Make a temporary engine for a stage to load. Its files are symbolic links."""
        for name, origin in self.origins.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(origin.absolute())
        files.write_manifest(folder / MANIFEST, self.manifest)
        return folder


@dataclass(frozen=True)
class Publication:
    """What an output is to hold."""

    manifest_name: str
    header: dict[str, Any]
    """The manifest's values, less `files`."""
    records: Mapping[str, FileRecord]
    origins: Mapping[str, Path]

    @classmethod
    def of_engine(cls, contents: Contents) -> "Publication":
        header = files.json_values(contents.manifest)
        del header["files"]
        return cls(MANIFEST, header, contents.manifest.files, contents.origins)

    @classmethod
    def of_export(cls, folder: Path, records: Mapping[str, FileRecord]) -> "Publication":
        origins = {name: folder / name for name in records}
        return cls(EXPORT_MANIFEST, {"format": 1}, records, origins)


def publish(publication: Publication, output: Path) -> None:
    output = output.resolve()
    with _staging(output) as staging:
        _check_unchanged(output, thorough=True)
        if _is_current(publication, output):
            return
        _check_room(bytes_to_copy(publication.records, publication.origins, output), output)
        _write(publication, staging / "new", output)
        check_replaceable(output, publication.manifest_name)  # copying may have taken minutes
        _carry_over(output, staging / "new")
        renaming.replace_folder(staging / "new", output, aside=staging / "old")
    os.utime(output / publication.manifest_name)  # see files.damaged


def recover(output: Path) -> None:
    """Clear up after a run that was killed while it published."""
    output = output.resolve()
    if os.path.lexists(_staging_path(output)):
        with _staging(output):
            pass


def check_replaceable(output: Path, manifest_name: str) -> None:
    """Refuse an output whose replacement would lose anything that we did not write."""
    if output.exists() and not output.is_dir():
        raise ShardwrightError(f"output={output} is a file. Choose a folder.")
    if os.path.ismount(output.resolve()):
        raise ShardwrightError(
            f"output={output} is a mount point, which cannot be replaced in one step. Choose a "
            f"folder in it, such as {output / 'engine'}."
        )
    if not os.access(parent := resources.existing_parent(output.resolve().parent), os.W_OK):
        raise ShardwrightError(
            f"output={output} is made beside its place and renamed, but {parent} cannot be "
            "written to. Choose another folder."
        )
    _check_unchanged(output, thorough=False)
    for name in _added(output):
        is_export = manifest_name == EXPORT_MANIFEST and _listed(output / EXPORT_MANIFEST)
        if not (is_export and _MODEL_CARD.fullmatch(name) and (output / name).is_file()):
            raise _foreign(output, name)


def is_output(folder: Path) -> bool:
    return bool(_listed(folder / MANIFEST) or _listed(folder / EXPORT_MANIFEST))


def bytes_to_copy(
    records: Mapping[str, FileRecord], origins: Mapping[str, Path], output: Path
) -> int:
    """The disk that these files will take at `output`."""
    linked = _linkable(records, origins, output)
    return sum(record.size for name, record in records.items() if name not in linked)


def _staging_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.shardwright")


@contextlib.contextmanager
def _staging(output: Path) -> Iterator[Path]:
    """An empty place beside `output`. Its lock is there too, as runs may use different stores."""
    staging = _staging_path(output)

    def clear() -> None:
        renaming.restore(output, aside=staging / "old")
        shutil.rmtree(staging, ignore_errors=True)

    with locks.held(Path(f"{staging}.lock"), f"{output}: waiting for another run"):
        clear()
        try:
            yield staging
        finally:
            clear()


def _write(publication: Publication, folder: Path, output: Path) -> None:
    linkable = _linkable(publication.records, publication.origins, output)
    records = {}
    for name, record in publication.records.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if not (name in linkable and _link(*linkable[name], target)):
            shutil.copyfile(publication.origins[name], target)
            files.flush(target)
        status = target.stat()
        records[name] = FileRecord(record.digest, record.size, status.st_mtime_ns, status.st_ino)
    manifest = publication.header | {"files": records}
    files.write_manifest(folder / publication.manifest_name, manifest)
    for parent in {folder, *((folder / name).parent for name in records)}:
        files.flush(parent)


def _linkable(
    records: Mapping[str, FileRecord], origins: Mapping[str, Path], output: Path
) -> dict[str, tuple[Path, int]]:
    """For each weight file that needs no copy: what to link to, and its present link count."""
    present = _our_files(output)
    device = resources.file_system(output)
    found = {}
    for name, record in records.items():
        if not name.endswith(_WEIGHTS_SUFFIX):
            continue
        origin = origins[name].stat()
        is_same = name in present and present[name].digest == record.digest
        if origin.st_nlink == 1 and origin.st_dev == device:
            found[name] = origins[name], 1
        elif is_same and _is_private(output / name, origins[name]):
            found[name] = output / name, (output / name).stat().st_nlink
    return found


def _link(source: Path, links: int, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links, or another user's file
        return False
    if target.stat().st_nlink == links + 1:
        return True
    target.unlink()  # another run linked it in the meantime
    return False


def _is_private(path: Path, origin: Path) -> bool:
    """Whether an output's file has no other name, but for that of a weight file in the store."""
    if not path.is_file():
        return False
    in_store = path.name.endswith(_WEIGHTS_SUFFIX) and path.samefile(origin)
    return path.stat().st_nlink == (2 if in_store else 1)


def _is_current(publication: Publication, output: Path) -> bool:
    def digests(records: Mapping[str, FileRecord]) -> dict[str, str]:
        return {name: record.digest for name, record in records.items()}

    manifest = output / publication.manifest_name
    if not (present := _listed(manifest)) or digests(present) != digests(publication.records):
        return False
    values = files.read_manifest(manifest, dict[str, Any])
    return all(values.get(key) == value for key, value in publication.header.items()) and all(
        _is_private(output / name, origin) for name, origin in publication.origins.items()
    )


def _carry_over(output: Path, new: Path) -> None:
    """Keep the folder's permissions, and the files that `check_replaceable` has allowed."""
    if not output.exists():
        return
    for name in _added(output):
        if os.path.lexists(new / name):
            raise _foreign(output, name)
        shutil.copy2(output / name, new / name, follow_symlinks=False)
        if not (new / name).is_symlink():
            files.flush(new / name)
    shutil.copymode(output, new)


def _check_unchanged(output: Path, *, thorough: bool) -> None:
    """A file that is missing loses nothing. `thorough` also finds edits that kept the mtime."""
    for manifest in (output / MANIFEST, output / EXPORT_MANIFEST):
        if not manifest.is_file():
            continue
        listed = _listed(manifest)
        present = {name: kept for name, kept in listed.items() if (output / name).exists()}
        checked_ns = manifest.stat().st_mtime_ns if thorough else None
        if changed := files.damaged(output, present, checked_ns) if listed else manifest.name:
            raise ShardwrightError(
                f"output={output} holds {changed}, which is not as Shardwright wrote it. Choose "
                "another folder, or delete this one if you do not need it: nothing was changed."
            )


def _check_room(size: int, output: Path) -> None:
    if size > (free := resources.free_disk(output)):
        raise ShardwrightError(
            f"output={output} needs {format_size(size)} of disk, and has {format_size(free)} free. "
            "Free some space or choose another `output`: finished work is kept."
        )


def _added(output: Path) -> Iterator[str]:
    """The files, links and folders under `output` that we did not put there."""
    ours = {MANIFEST, EXPORT_MANIFEST, *_our_files(output)}
    our_folders = {folder.as_posix() for name in ours for folder in Path(name).parents}

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for parent, folders, names in os.walk(output, onerror=fail):
        for path in (Path(parent, name) for name in sorted([*names, *folders])):
            name = path.relative_to(output).as_posix()
            if path.is_symlink() or name not in (our_folders if path.is_dir() else ours):
                yield name


def _foreign(output: Path, name: str) -> ShardwrightError:
    return ShardwrightError(
        f"output={output} holds {name}, which is not part of a Shardwright engine or export. "
        "Move it away or choose another folder: nothing was changed."
    )


def _our_files(output: Path) -> dict[str, FileRecord]:
    return _listed(output / MANIFEST) | _listed(output / EXPORT_MANIFEST)


def _listed(manifest: Path) -> dict[str, FileRecord]:
    try:
        return files.read_manifest(manifest, _Listing).files
    except ShardwrightError:
        return {}
