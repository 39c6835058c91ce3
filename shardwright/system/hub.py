"""The Hugging Face Hub, or its local cache when the Hub cannot be reached."""

import logging
import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from tqdm import tqdm

from shardwright.system import files
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance, Progress

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Repository:
    """A model's repository at one commit."""

    name: str
    revision: str
    commit: str
    sizes: dict[str, int]
    """Of its files, by path. Offline, these are the files that are cached."""

    @classmethod
    def open(cls, name: str, revision: str | None) -> "Repository":
        revision = revision or constants.DEFAULT_REVISION
        try:
            info = HfApi().model_info(
                name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise _explain(name, error) from None
        except Exception as error:  # the HTTP client, and so its errors, differ between releases
            return cls._from_cache(name, revision, error)
        assert info.sha
        sizes = {file.rfilename: file.size or 1 for file in info.siblings or []}
        return cls(name, revision, info.sha, sizes)

    @classmethod
    def _from_cache(cls, name: str, revision: str, cause: Exception) -> "Repository":
        try:
            snapshot = _cached_snapshot(name, revision)
        except (errors.LocalEntryNotFoundError, ValueError):
            raise _explain(name, cause) from None
        log.info("The Hub was not reached (%s). Using the cached commit %s.", cause, snapshot.name)
        cached = (file for file in files.files_under(snapshot) if (snapshot / file).is_file())
        sizes = {file: (snapshot / file).stat().st_size for file in cached}
        return cls(name, revision, snapshot.name, sizes)

    def missing_bytes(self, names: Iterable[str]) -> int:
        """The size of those of the files that exist and are not cached."""
        return sum(self.sizes[name] for name in self._missing(names))

    def download(self, names: Collection[str], progress: Progress | None = None) -> Path:
        """Fetch those of the files that exist and are not cached. Returns their folder."""
        missing = self._missing(names)
        advance = progress(self.missing_bytes(missing)) if progress else lambda size: None
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(lambda name: self._fetch(name, self.commit, advance), missing))
        try:
            return _cached_snapshot(self.name, self.commit)
        except errors.LocalEntryNotFoundError:
            raise ShardwrightError(
                f"{self.name} is not a checkpoint: it has none of {', '.join(names)}."
            ) from None

    def remember_revision(self, name: str) -> None:
        """Have the cache note the branch's commit, for offline use. `name` is a cached file.

        It does so only when a file is asked for by the branch, and `download` asks by the commit.
        """
        if self._cached(name, self.revision) != self._cached(name, self.commit):
            self._fetch(name, self.revision, lambda size: None)

    def _missing(self, names: Iterable[str]) -> list[str]:
        return [n for n in names if n in self.sizes and not self._cached(n, self.commit)]

    def _cached(self, name: str, revision: str) -> str | None:
        path = try_to_load_from_cache(self.name, name, revision=revision)
        return path if isinstance(path, str) else None

    def _fetch(self, name: str, revision: str, advance: Advance) -> None:
        try:
            hf_hub_download(self.name, name, revision=revision, tqdm_class=_reporter(advance))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise _explain(self.name, error) from None


def _cached_snapshot(name: str, revision: str) -> Path:
    """Its folder, however few of the repository's files it holds."""
    return Path(
        snapshot_download(name, revision=revision, local_files_only=True, ignore_patterns="*")
    )


def _reporter(advance: Advance) -> Any:
    """A tqdm class that draws nothing, and passes on the bytes."""

    class Reporter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, initial: int = 0, **options: Any) -> None:
            super().__init__(disable=True)
            self.update(initial)

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """Without these two, the Xet client reports its bytes twice, on two bars."""

        set_transfer_postfix_str = update_transfer

    return Reporter


def fetch_data_file(address: str) -> Path:
    """The file at `datasets/OWNER/NAME[@REVISION]/PATH`. A model's repository has no prefix."""
    match = re.fullmatch(r"(datasets/)?([\w.-]+/[\w.-]+)(?:@([^/]+))?/(.+)", address)
    if not match:
        raise ShardwrightError(f"hf://{address} is not of the form hf://datasets/OWNER/NAME/FILE.")
    dataset, name, revision, file = match.groups()
    try:
        return Path(hf_hub_download(name, file, repo_type=dataset and "dataset", revision=revision))
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ShardwrightError(
            f"hf://{address} could not be fetched ({cause}). Check the spelling, the network "
            "and HF_TOKEN."
        ) from None


def _explain(name: str, error: Exception) -> ShardwrightError:
    if isinstance(error, errors.GatedRepoError):
        return ShardwrightError(
            f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then set "
            "HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ShardwrightError(f"{name} has no such revision. Check model.revision.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return ShardwrightError(
            f"There is no folder and no Hub model named {name}. Check the spelling; for a private "
            "model, set HF_TOKEN."
        )
    cause = str(error).strip().partition("\n")[0]
    return ShardwrightError(
        f"{name} is no folder, is not in the Hub cache, and could not be fetched ({cause}). "
        "Check the spelling, the network and HF_HUB_OFFLINE."
    )
