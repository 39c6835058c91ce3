"""Sorting the columns of a matrix in activation order (GPTQ's desc_act) by their groups.

A rank gathers its inputs into the same order, and then runs an ordinary grouped matmul. A
row-parallel rank has an uneven share of every group, so it pads each share to whole smaller groups.
"""

from dataclasses import dataclass

import numpy as np

from shardwright.checkpoints import packed
from shardwright.checkpoints.stored import View
from shardwright.formats.floats import Array


@dataclass(frozen=True)
class SortedColumns:
    order: Array
    """int32: for each of the rank's columns, the input that it multiplies."""
    is_padding: Array
    groups: Array
    """For each of the rank's groups, the source's."""

    @classmethod
    def of(cls, view: View, columns: range) -> "SortedColumns":
        assert view.format
        size, width = view.format.layout_of(columns, view.shape[1])
        index = packed.group_index(view)[columns.start : columns.stop]
        by_group, counts = index.argsort(kind="stable"), np.bincount(index)
        padding = -counts % size
        places = np.arange(len(index)) + (padding.cumsum() - padding).repeat(counts)
        order, is_padding = np.zeros(width, np.int32), np.ones(width, bool)
        order[places], is_padding[places] = by_group, False
        return cls(order, is_padding, groups=index[order[::size]])

    def values(self, block: Array, zeros: Array | None) -> Array:
        """The int8 values in order. Padding gets its group's zero point, so its weight is 0."""
        block = block.take(self.order, axis=1)
        (padding,) = self.is_padding.nonzero()
        size = len(self.order) // len(self.groups)
        block[:, padding] = 0 if zeros is None else zeros[:, padding // size]
        return block
