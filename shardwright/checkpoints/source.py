"""A model's source: a folder, or a Hub repository pinned to one commit."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shardwright.checkpoints import selection, tokenizer_files
from shardwright.checkpoints.selection import Selection
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Progress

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
    def paths(self) -> list[Path]:
        names = (self.selection.config, *self.selection.weights, *self.extras)
        return [self.folder / name for name in names]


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


def identify(name: str, revision: str | None) -> str:
    """What the source is now. It changes whenever the source's contents do."""
    if is_folder(name):
        return _open_folder(name).revision
    from shardwright.system import hub

    return hub.Repository.open(name, revision).commit


def fetch(name: str, revision: str | None, progress: Progress) -> Source:
    if is_folder(name):
        return _open_folder(name)
    from shardwright.system import hub

    repository = hub.Repository.open(name, revision)
    folder = repository.download(selection.DESCRIPTIONS)
    chosen = selection.select(repository.sizes, folder, name)
    extras = tokenizer_files.wanted(repository.sizes)
    repository.download([*chosen.weights, *extras], progress)
    return Source(name, folder, repository.commit, chosen, extras)


def bytes_to_download(name: str, revision: str | None) -> int:
    """What `fetch` would add to the Hub's cache."""
    if is_folder(name):
        return 0
    from shardwright.system import hub

    repository = hub.Repository.open(name, revision)
    folder = repository.download(selection.DESCRIPTIONS)
    chosen = selection.select(repository.sizes, folder, name)
    wanted = (*chosen.weights, *tokenizer_files.wanted(repository.sizes))
    return sum(repository.sizes[file] for file in wanted if not (folder / file).exists())


def fetch_config(name: str, revision: str | None) -> Path:
    """The config file alone, which is all that planning needs."""
    if is_folder(name):
        folder, names = Path(name), _file_names(Path(name))
    else:
        from shardwright.system import hub

        repository = hub.Repository.open(name, revision)
        folder, names = repository.download(selection.DESCRIPTIONS), list(repository.sizes)
    path = folder / selection.config_name(names, folder, name)
    selection.check_is_json(path)
    return path


def _open_folder(name: str) -> Source:
    folder = Path(os.path.abspath(name))
    names = _file_names(folder)
    chosen, extras = selection.select(names, folder, name), tokenizer_files.wanted(names)
    stamps = {
        file: files.stamp(folder / file) for file in (chosen.config, *chosen.weights, *extras)
    }
    return Source(str(folder), folder, files.value_digest([folder, stamps]), chosen, extras)


def _file_names(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir() if path.is_file()]
