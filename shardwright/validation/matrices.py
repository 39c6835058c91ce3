"""Matrices that are read when they are needed. Only the reading of bytes is shared with convert."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardwright.checkpoints.raw import read_raw
from shardwright.checkpoints.stored import Stored, View


@dataclass(frozen=True, eq=False)
class Matrix:
    """[outputs, inputs], read a few rows at a time. A vector has one column."""

    shape: tuple[int, int]
    read: Callable[[range], Tensor]
    """The rows, in any float dtype."""

    def whole(self) -> Tensor:
        return self.read(range(self.shape[0])).float()

    def pick(self, rows: Tensor) -> "Matrix":
        """The matrix of these rows, which should not be far apart where they are neighbours."""

        def read(wanted: range) -> Tensor:
            own = rows[wanted.start : wanted.stop]
            first = int(own.min())
            block = self.read(range(first, int(own.max()) + 1))
            return block if (own.diff() == 1).all() else block[own - first]

        return Matrix((len(rows), self.shape[1]), read)

    def part(self, rows: range) -> "Matrix":
        return Matrix((len(rows), self.shape[1]), lambda own: self.read(rows[own.start : own.stop]))


def joined(parts: Sequence[Matrix], axis: int = 0) -> Matrix:
    """One below the other, or with axis 1 side by side."""
    if len(parts) == 1:
        return parts[0]
    height, width = parts[0].shape
    if axis == 1:
        shape = height, sum(part.shape[1] for part in parts)
        return Matrix(shape, lambda rows: torch.cat([part.read(rows) for part in parts], 1))

    def read(rows: range) -> Tensor:
        blocks, start = [], 0
        for part in parts:
            if own := range(max(rows.start - start, 0), min(rows.stop - start, part.shape[0])):
                blocks.append(part.read(own))
            start += part.shape[0]
        return torch.cat(blocks)

    return Matrix((sum(part.shape[0] for part in parts), width), read)


def as_stored(stored: Stored) -> Matrix:
    """Its values in their own dtype. All axes after the first count as columns."""
    height, width = (*stored.shape, 1)[0], math.prod(stored.shape[1:])
    if len(stored.shape) != 2:
        pitch = stored.strides[0] if height > 1 else width
        stored = replace(stored, shape=(height, width), strides=(pitch, 1))
    view, dtype = View(str(stored.file), (stored,)), getattr(torch, stored.dtype)

    def read(rows: range) -> Tensor:
        block = torch.from_numpy(read_raw(view, rows, range(width)))
        return block.flatten().view(dtype).view(len(rows), width)

    return Matrix((height, width), read)
