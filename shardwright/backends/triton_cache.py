"""Keeping Triton's compiled kernels in an engine, which may be moved or read-only."""

import shutil
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

KERNELS = "kernels"
"""The folder, in a rank's own, for its compiled Triton kernels."""

_NEEDED = (".json", ".cubin", ".so")  # the rest are the compiler's intermediate forms


def prefer(folder: Path) -> None:
    """Look in `folder` first. What is not there is compiled into Triton's usual cache."""

    class EngineFirst(FileCacheManager):  # type: ignore[misc]
        def get_file(self, filename: str) -> str | None:
            stored = folder / self.key / filename
            return str(stored) if stored.exists() else super().get_file(filename)

        def get_group(self, filename: str) -> dict[str, str] | None:
            # Triton's own lists hold absolute paths, so the folder's contents stand in for them.
            if (folder / self.key / filename).exists():
                return {path.name: str(path) for path in (folder / self.key).iterdir()}
            return super().get_group(filename)  # type: ignore[no-any-return]

    triton.knobs.cache.manager_class = EngineFirst


def compile_into(scratch: Path) -> None:
    triton.knobs.cache.dir = str(scratch)


def keep(scratch: Path, folder: Path) -> int:
    """Copy what a load needs. Returns the number of kernels."""
    for path in scratch.glob("*/*"):
        if path.suffix in _NEEDED and not path.name.startswith("__grp__"):
            (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / path.parent.name / path.name)
    return len(list(folder.glob("*/*.cubin")))
