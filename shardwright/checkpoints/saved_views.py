"""A Checkpoint in the store. Each part's views have a file, which is read when they are needed.

A model with experts has a hundred thousand stored tensors, too many for every rank to hold.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import msgspec

from shardwright.checkpoints.convert import Checkpoint
from shardwright.checkpoints.stored import View
from shardwright.system.files import read_json, write_json

_CHECKPOINT, _VIEWS = "checkpoint.json", "views"
_PARTS_KEPT = 4


def save(checkpoint: Checkpoint, folder: Path) -> None:
    write_json(folder / _CHECKPOINT, replace(checkpoint, views={}))
    (folder / _VIEWS).mkdir(exist_ok=True)
    for part, names in groupby(sorted(checkpoint.views), _part_of):
        views = {name: checkpoint.views[name] for name in names}
        (folder / _VIEWS / f"{part}.json").write_bytes(msgspec.json.encode(views, enc_hook=str))


def load(folder: Path, as_floats: bool = False) -> Checkpoint:
    """With `as_floats`, every quantized matrix is dequantized as it is read."""
    checkpoint = read_json(folder / _CHECKPOINT, Checkpoint)
    views = _SavedViews(folder / _VIEWS, as_floats)
    return replace(checkpoint, views=views, scheme=None if as_floats else checkpoint.scheme)


class _SavedViews(Mapping[str, View]):
    def __init__(self, folder: Path, as_floats: bool) -> None:
        self._folder, self._as_floats = folder, as_floats
        self._part = lru_cache(_PARTS_KEPT)(self._read_part)

    def __getitem__(self, name: str) -> View:
        return self._part(_part_of(name))[name]

    def __iter__(self) -> Iterator[str]:
        return (name for path in sorted(self._folder.iterdir()) for name in self._part(path.stem))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _read_part(self, part: str) -> dict[str, View]:
        views = read_json(self._folder / f"{part}.json", dict[str, View])
        if not self._as_floats:
            return views
        return {name: v.as_floats("float32") if v.scales else v for name, v in views.items()}


def _part_of(name: str) -> str:
    return name.partition(".")[0]
