"""A model's source: a folder, or a Hub repository pinned to one commit. Likewise an adapter's."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.checkpoints import selection, tokenizer_files
from shardwright.checkpoints.adapter_config import read_lora_config
from shardwright.checkpoints.selection import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Selection
from shardwright.models.config import MODELOPT_CONFIG
from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Progress

if TYPE_CHECKING:
    from shardwright.system.hub import Repository

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    folder: Path
    revision: str
    weights: str
    extras: tuple[str, ...]
    """The tokenizer's files and the generation config, if it was saved with them."""

    @property
    def names(self) -> tuple[str, ...]:
        return (ADAPTER_CONFIG, self.weights, *self.extras)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    revision: str
    """A Hub commit, or for a folder a digest of its files' sizes and times."""
    selection: Selection
    extras: tuple[str, ...]
    """The tokenizer's files and the generation config."""
    modelopt_config: bool = False
    adapter: AdapterFiles | None = None
    """If `model.source` names an adapter. It then has the name and the revision."""

    @property
    def names(self) -> tuple[str, ...]:
        configs = (self.selection.config, *([MODELOPT_CONFIG] if self.modelopt_config else []))
        return (*configs, *self.selection.weights, *self.extras)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]


@dataclass(frozen=True)
class _Place:
    """A folder, or a repository of which only the small files that describe it are fetched."""

    name: str
    folder: Path
    names: Collection[str]
    repository: "Repository | None" = None

    def revision(self, chosen: Collection[str]) -> str:
        if self.repository:
            return self.repository.commit
        stamps = {file: files.stamp(self.folder / file) for file in chosen}
        return files.value_digest([self.folder, stamps])

    def download(self, chosen: tuple[str, ...], progress: Progress | None) -> None:
        if self.repository:
            self.repository.download(chosen, progress)
            self.repository.remember_revision(chosen[0])


def is_folder(name: str, key: str = "model.source") -> bool:
    if Path(name).is_dir():
        return True
    if Path(name).exists():
        raise ShardwrightError(f"{key}={name} is a file. Give the folder that holds it.")
    if not _HUB_ID.fullmatch(name):
        raise ShardwrightError(f"{key}={name} is neither a folder nor a Hub id (owner/name).")
    return False


def base_of(name: str) -> str | None:
    """The base that a folder names, if it holds an adapter."""
    folder = Path(name)
    if not (folder.is_dir() and selection.is_adapter(_file_names(folder))):
        return None
    return read_lora_config(folder / ADAPTER_CONFIG).base_model_name_or_path


def identify(name: str, revision: str | None) -> object:
    """What the source is now. It changes whenever the files that `fetch` would choose do."""
    base, adapter = _base_and_adapter(name, revision)
    source = _source(base)
    # An offline cache may lack files of its commit, and gain them later.
    identity = [source.revision, source.names if base.repository else source.selection.notes]
    return [identity, _adapter_identity(adapter)] if adapter else identity


def fetch(name: str, revision: str | None, progress: Progress) -> Source:
    base, adapter = _base_and_adapter(name, revision)
    source, found = _source(base), adapter and _fetch_adapter(adapter)
    base.download(source.names, progress)
    return (
        replace(source, name=found.name, revision=found.revision, adapter=found)
        if found
        else source
    )


def bytes_to_download(name: str, revision: str | None) -> int:
    """What `fetch` would add to the Hub's cache."""
    base, _ = _base_and_adapter(name, revision)
    return base.repository.missing_bytes(_source(base).names) if base.repository else 0


def fetch_configs(name: str, revision: str | None) -> tuple[Path, Path | None]:
    """The model's config file, and the adapter's if the source is one. Planning needs no more."""
    base, adapter = _base_and_adapter(name, revision)
    path = base.folder / selection.config_name(base.names, base.name)
    selection.check_is_json(path)
    return path, adapter.folder / ADAPTER_CONFIG if adapter else None


def identify_adapter(name: str) -> object:
    """`name` is `model.adapter`, as below."""
    return _adapter_identity(_adapter_place(name))


def fetch_adapter(name: str, progress: Progress) -> AdapterFiles:
    return _fetch_adapter(_adapter_place(name), progress)


def fetch_adapter_config(name: str) -> Path:
    return _adapter_place(name).folder / ADAPTER_CONFIG


def two_adapters() -> ShardwrightError:
    return ShardwrightError(
        "model.source is an adapter, and model.adapter is another. Only one can be merged: give "
        "the base model as model.source."
    )


def _place(name: str, revision: str | None, key: str = "model.source") -> _Place:
    if is_folder(name, key):
        folder = Path(os.path.abspath(name))
        return _Place(name, folder, _file_names(folder))
    from shardwright.system.hub import Repository  # its HTTP client is slow to import

    repository = Repository.open(name, revision)
    return _Place(name, repository.download(selection.DESCRIPTIONS), repository.sizes, repository)


def _base_and_adapter(name: str, revision: str | None) -> tuple[_Place, _Place | None]:
    place = _place(name, revision)
    if not selection.is_adapter(place.names):
        return place, None
    config = read_lora_config(place.folder / ADAPTER_CONFIG)
    remedy = f"Give the base as model.source, with model.adapter={name}."
    if not (base := config.base_model_name_or_path):
        raise ShardwrightError(f"{name} is an adapter that does not name its base. {remedy}")
    try:
        return _place(base, config.revision, "base_model_name_or_path"), place
    except ShardwrightError as error:
        raise ShardwrightError(f"{name} is a LoRA adapter for {base}. {error} {remedy}") from None


def _source(place: _Place) -> Source:
    source = Source(
        name=place.name if place.repository else str(place.folder),
        folder=place.folder,
        revision="",
        selection=selection.select(place.names, place.folder, place.name),
        extras=tokenizer_files.wanted(place.names),
        modelopt_config=MODELOPT_CONFIG in place.names,
    )
    return replace(source, revision=place.revision(source.names))


def _adapter_place(name: str) -> _Place:
    """A Hub id may end in @REVISION."""
    name, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    place = _place(name, revision or None, "model.adapter")
    if ADAPTER_CONFIG not in place.names:
        raise ShardwrightError(
            f"model.adapter={name} is no PEFT adapter: it has no {ADAPTER_CONFIG}."
        )
    return place


def _adapter_files(place: _Place) -> AdapterFiles:
    if (weights := next((name for name in ADAPTER_WEIGHTS if name in place.names), None)) is None:
        raise ShardwrightError(
            f"The adapter {place.name} has no {' and no '.join(ADAPTER_WEIGHTS)}."
        )
    name = place.name if place.repository else str(place.folder)
    found = AdapterFiles(name, place.folder, "", weights, tokenizer_files.wanted(place.names))
    return replace(found, revision=place.revision(found.names))


def _adapter_identity(place: _Place) -> object:
    found = _adapter_files(place)
    return [found.revision, found.names]


def _fetch_adapter(place: _Place, progress: Progress | None = None) -> AdapterFiles:
    found = _adapter_files(place)
    place.download(found.names, progress)
    return found


def _file_names(folder: Path) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
