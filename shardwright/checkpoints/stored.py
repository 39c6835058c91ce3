"""Where a tensor's bytes are, and views that arrange them as a canonical tensor."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import get_args

from shardwright.formats.dtypes import ITEM_BYTES, Dtype
from shardwright.formats.weights import WeightFormat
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


@dataclass(frozen=True)
class Repeat:
    """Each stored row stands for so many, as a block's scales do, up to `rows` in all."""

    times: int
    rows: int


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
    repeat: Repeat | None = None

    @classmethod
    def packed(cls, file: Path, offset: int, dtype: str, shape: tuple[int, ...]) -> "Stored":
        return cls(file, offset, dtype, *_contiguous(shape))

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape in values."""
        if self.repeat:
            return (self.repeat.rows, *self.shape[1:])
        if (packing := self.packing) is None:
            return self.shape
        count = 8 * ITEM_BYTES.get(self.dtype, 1) // packing.bits
        return tuple(n * count if axis == packing.axis else n for axis, n in enumerate(self.shape))

    @property
    def holds_pairs(self) -> bool:
        """Two columns to a byte, as in an engine."""
        return self.packing is not None and self.dtype == "uint8"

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
class LowRank:
    """What an adapter adds to a matrix: scale * B A. To a bias it adds scale * B."""

    a: "View | None"
    """[rank, columns]"""
    b: "View"
    """[rows, rank]"""
    scale: float
    lengths: "View | None" = None
    """[rows]: DoRA's magnitudes, to which the rows of the sum are scaled."""


@dataclass(frozen=True)
class Computed:
    """Floats that are made as they are read: a view's weights, dequantized, with any update."""

    base: "View"
    dtype: Dtype
    update: LowRank | None = None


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
    format: WeightFormat | None = None
    global_scales: "View | None" = None
    """[rows, 1]"""
    reciprocal: bool = False
    """These global scales divide."""
    group_index: "View | None" = None
    """[columns]: the group of each, if groups are not runs of columns."""
    computed: tuple[Computed, ...] = ()
    """In place of pieces. Each gives equally many rows, as the experts of a layer do."""

    def as_floats(self, dtype: Dtype, update: LowRank | None = None) -> "View":
        member = Computed(replace(self, norm_head=False), dtype, update)
        return View(self.name, (), norm_head=self.norm_head, computed=(member,))

    def with_rows(self, rows: Rows | None) -> "View":
        """Only these rows, of the values and of all that goes with each row."""
        parts = (self.scales, self.zeros, self.global_scales)
        scales, zeros, global_scales = (part and replace(part, rows=rows) for part in parts)
        return replace(self, rows=rows, scales=scales, zeros=zeros, global_scales=global_scales)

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
        if self.computed:
            rows, *columns = self.computed[0].base.shape
            return (rows * len(self.computed), *columns)
        stored = self.stored_shape
        return (math.prod(self.rows.shape), *stored[1:]) if self.rows else stored

    @property
    def dtype(self) -> str:
        return self.computed[0].dtype if self.computed else self.pieces[0].dtype

    @property
    def is_float(self) -> bool:
        """In one of the dtypes that a model computes in."""
        return self.dtype in get_args(Dtype)


@lru_cache(256)
def _contiguous(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and its strides, as tuples that thousands of experts then share."""
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def unreadable(path: Path, cause: str) -> ShardwrightError:
    """The error for a weight file that is not what its name says, with the usual causes named."""
    with path.open("rb") as file:
        start = file.read(64).lstrip().lower()
    if start.startswith(b"version https://git-lfs"):
        return ShardwrightError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")
    if start.startswith((b"<!doctype", b"<html")):
        cause = "it is a web page"
    return ShardwrightError(f"{path} cannot be read: {cause}. Download it again.")
