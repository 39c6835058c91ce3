"""The Hugging Face Hub, or its local cache when the Hub cannot be reached."""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from tqdm import tqdm

from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Progress

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    commit: str
    sizes: dict[str, int]
    """The files at the top of the repository."""
    offline: bool = False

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
            return cls._cached(name, revision, error)
        assert info.sha
        sizes = {file.rfilename: file.size or 1 for file in info.siblings or []}
        return cls(name, revision, info.sha, {k: v for k, v in sizes.items() if "/" not in k})

    @classmethod
    def _cached(cls, name: str, revision: str, cause: Exception) -> "Repository":
        reference = _cache(name) / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        snapshot = _cache(name) / "snapshots" / commit
        if not snapshot.is_dir():
            raise _explain(name, cause)
        log.info("The Hub was not reached (%s). Using the cached commit %s.", cause, commit)
        sizes = {path.name: path.stat().st_size for path in snapshot.iterdir() if path.is_file()}
        return cls(name, revision, commit, sizes, offline=True)

    def download(
        self,
        names: Iterable[str],
        progress: Progress = lambda total: lambda done: None,
    ) -> Path:
        """Fetch those of the files that exist and are not cached. Returns their folder."""
        snapshot = _cache(self.name) / "snapshots" / self.commit
        wanted = [name for name in names if name in self.sizes and not (snapshot / name).exists()]
        advance = progress(sum(self.sizes[name] for name in wanted))

        class Reporter(tqdm):  # type: ignore[type-arg]
            def __init__(self, *arguments: Any, initial: int = 0, **options: Any) -> None:
                super().__init__(disable=True)
                self.update(initial)

            def update(self, n: float | None = 1) -> None:
                advance(n or 0)

            def update_transfer(self, *arguments: Any, **options: Any) -> None:
                """Without these two, the Xet client reports its bytes twice, on two bars."""

            set_transfer_postfix_str = update_transfer

        def fetch(name: str) -> None:
            try:
                hf_hub_download(self.name, name, revision=self.commit, tqdm_class=Reporter)
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                raise _explain(self.name, error) from None

        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(fetch, wanted))
        if not self.offline and self.revision != self.commit:
            # Downloading by commit leaves no note of the branch, which offline use depends on.
            reference = _cache(self.name) / "refs" / self.revision
            if not reference.is_file() or reference.read_text() != self.commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self.commit)
        return snapshot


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


def _cache(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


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
