"""Where a tensor's bytes are, and views that arrange them as a canonical tensor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.models.origins import Rows
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Packing:
    """Small integers that share a word: the first in its lowest bits, each plus half its range."""

    bits: int
    axis: int
    interleaved: bool = False
    """A word holds its even values and then its odd ones."""
    less_one: bool = False
    """One was subtracted from each value by subtracting from the whole word, so a 0 borrows."""


@dataclass(frozen=True, slots=True)
class Stored:
    file: Path
    offset: int
    """In bytes."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    packing: Packing | None = None
    """With it, the dtype, shape and strides are those of the words."""

    @classmethod
    def packed(cls, file: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> "Stored":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(file, offset, dtype, shape, strides)

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape in values."""
        if (packing := self.packing) is None:
            return self.shape
        count = 8 * ITEM_BYTES.get(self.dtype, 1) // packing.bits
        return tuple(n * count if axis == packing.axis else n for axis, n in enumerate(self.shape))

    def select(self, axis: int, index: int) -> "Stored":
        """The tensor of one axis less that lies at `index` along `axis`."""
        return replace(
            self,
            offset=self.offset + index * self.strides[axis] * ITEM_BYTES.get(self.dtype, 1),
            shape=self.shape[:axis] + self.shape[axis + 1 :],
            strides=self.strides[:axis] + self.strides[axis + 1 :],
        )

    def transposed(self) -> "Stored":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])


@dataclass(frozen=True)
class View:
    """A vector or matrix that is read only when, and as far as, it is asked for."""

    name: str
    """The checkpoint's own name for the tensor that this is all or part of."""
    pieces: tuple[Stored, ...]
    axis: int = 0
    """The axis along which the pieces join."""
    rows: Rows | None = None
    norm_head: bool = False
    """Each row is read divided by its length."""
    scales: "View | None" = None
    """[rows, groups] for a quantized matrix, whose weights are (value - zero) * scale."""
    zeros: "View | None" = None

    @cached_property
    def edges(self) -> list[int]:
        """Where each piece starts along the axis, and where the last one ends."""
        return [0, *accumulate(piece.extent[self.axis] for piece in self.pieces)]

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.pieces[0].extent
        if len(self.pieces) == 1:
            return shape
        return (*shape[: self.axis], self.edges[-1], *shape[self.axis + 1 :])

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored_shape
        return (math.prod(self.rows.shape), *stored[1:]) if self.rows else stored

    @property
    def dtype(self) -> str:
        return self.pieces[0].dtype


def unreadable(path: Path, cause: str) -> ShardwrightError:
    """The error for a weight file that is not what its name says, with the usual causes named."""
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        return ShardwrightError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if start.startswith((b"<!doctype", b"<html")):
        cause = "it is a web page"
    return ShardwrightError(f"{path} cannot be read: {cause}. Download it again.")
