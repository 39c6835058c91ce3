"""A model's source: a folder, or a Hub repository pinned to one commit."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.checkpoints import selection, tokenizer_files
from shardwright.checkpoints.selection import Selection
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Progress

if TYPE_CHECKING:
    from shardwright.system.hub import Repository

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str
    """A Hub commit, or for a folder a digest of its files' sizes and times."""
    selection: Selection
    extras: tuple[str, ...]
    """The tokenizer's files and the generation config."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.selection.config, *self.selection.weights, *self.extras)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]


def is_folder(name: str) -> bool:
    if Path(name).is_dir():
        return True
    if Path(name).exists():
        raise ShardwrightError(f"model.source={name} is a file. Give the folder that holds it.")
    if not _HUB_ID.fullmatch(name):
        raise ShardwrightError(
            f"model.source={name} is neither a folder nor a Hub id (owner/name)."
        )
    return False


def identify(name: str, revision: str | None) -> object:
    """What the source is now. It changes whenever the files that `fetch` would choose do."""
    if is_folder(name):
        source = _open_folder(name)
        return [source.revision, source.selection.notes]
    # An offline cache may lack files of its commit, and gain them later.
    repository, source = _open_repository(name, revision)
    return [repository.commit, source.names]


def fetch(name: str, revision: str | None, progress: Progress) -> Source:
    if is_folder(name):
        return _open_folder(name)
    repository, source = _open_repository(name, revision)
    repository.download(source.names, progress)
    repository.remember_revision(source.selection.config)
    return source


def bytes_to_download(name: str, revision: str | None) -> int:
    """What `fetch` would add to the Hub's cache."""
    if is_folder(name):
        return 0
    repository, source = _open_repository(name, revision)
    return repository.missing_bytes(source.names)


def fetch_config(name: str, revision: str | None) -> Path:
    """The config file alone, which is all that planning needs."""
    if is_folder(name):
        folder = Path(name)
        names = _file_names(folder)
    else:
        repository = _repository(name, revision)
        folder = repository.download(selection.DESCRIPTIONS)
        names = list(repository.sizes)
    path = folder / selection.config_name(names, folder, name)
    selection.check_is_json(path)
    return path


def _repository(name: str, revision: str | None) -> "Repository":
    from shardwright.system.hub import Repository  # its HTTP client is slow to import

    return Repository.open(name, revision)


def _open_repository(name: str, revision: str | None) -> tuple["Repository", Source]:
    """Choose the files. Only the small ones that the choice reads are fetched."""
    repository = _repository(name, revision)
    folder = repository.download(selection.DESCRIPTIONS)
    chosen = selection.select(repository.sizes, folder, name)
    extras = tokenizer_files.wanted(repository.sizes)
    return repository, Source(name, folder, repository.commit, chosen, extras)


def _open_folder(name: str) -> Source:
    folder = Path(os.path.abspath(name))
    names = _file_names(folder)
    chosen = selection.select(names, folder, name)
    source = Source(str(folder), folder, "", chosen, tokenizer_files.wanted(names))
    stamps = {file: files.stamp(folder / file) for file in source.names}
    return replace(source, revision=files.value_digest([folder, stamps]))


def _file_names(folder: Path) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
