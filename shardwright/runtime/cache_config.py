"""How the KV cache is laid out and sized. It needs no torch, and the planner uses it too.

The layers of each kind are split into cache groups of about equal size. A block holds PAGE tokens
for the layers of one group, and all groups draw their blocks from one pool. So memory goes to
whichever kind needs it: long sequences mostly to the full layers, short ones to all alike. A page
is one block for each group: PAGE tokens of every layer.

Recurrent states have slots of their own, whose number follows from the number of pages.
"""

import bisect
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from shardwright.engines.manifest import Blueprint, Limits
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import PAGE
from shardwright.models.caches import CacheKind, FullAttention, PagedCacheSpec
from shardwright.models.layout import RankLayout, rank_layouts

_MAX_GROUPS = 16  # each has a block table, and takes the scheduler's time
# Of a block, for the emptiest kind. A block is as large as the largest group.
_FULL_ENOUGH = 15 / 16
_FLOAT32_BYTES = 4  # of scales and of recurrent states
_MIN_STATE_SLOTS = 4  # for padding, one request and its two snapshots


@dataclass(frozen=True)
class CacheConfig:
    groups: tuple[CacheKind, ...]
    """The kind of each cache group. It is the same on every rank."""
    limits: Limits
    dtype: str
    pages_per_state: float = 0
    """The pages that take as much memory as one request's recurrent state. 0 if there is none."""

    @classmethod
    def of(cls, blueprint: Blueprint) -> Self:
        limits = blueprint.limits
        layouts = rank_layouts(blueprint.spec, blueprint.parallel)
        groups = choose_groups([one.kv_caches() for one in layouts], limits.max_seq_len)
        config = cls(groups, limits, limits.cache_dtype(blueprint.spec))
        page = max(sum(map(config.page_bytes, layouts)), 1)
        return replace(config, pages_per_state=sum(map(_slot_bytes, layouts)) / page)

    @property
    def quantized(self) -> bool:
        return self.limits.kv_dtype != "auto"

    def layers_by_group(self, layout: RankLayout) -> list[dict[int, PagedCacheSpec]]:
        """A rank's layers in each group."""
        return _assign(layout.kv_caches(), self.groups, self.limits.max_seq_len)

    def page_bytes(self, layout: RankLayout) -> int:
        """On one rank. Its KV cache is this times its pages."""
        groups = [layers.values() for layers in self.layers_by_group(layout)]
        token = ITEM_BYTES[self.dtype] * max(sum(one.values for one in group) for group in groups)
        if self.quantized:
            scales = (sum(math.prod(one.scales_shape) for one in group) for group in groups)
            token += _FLOAT32_BYTES * max(scales)
        return len(self.groups) * PAGE * token

    def state_slots(self, pages: int) -> int:
        """Slot 0 is for padding. Each other holds a running request's state, or a snapshot.

        What memory there is beyond `min_pages` goes about equally to pages and to slots, until
        there is a slot and a snapshot for each request of a whole batch.
        """
        if not self.pages_per_state:
            return 0
        if pages <= self.min_pages:
            return min(pages, _MIN_STATE_SLOTS)
        most = 2 * (self.limits.max_batch_size - 1)
        pages_for_most = min(most * self.pages_per_state, self.max_pages - self.min_pages)
        more = int(most * (pages - self.min_pages) / pages_for_most) if most else 0
        return _MIN_STATE_SLOTS + min(more, most)

    def state_bytes(self, layout: RankLayout, pages: int) -> int:
        """Of the recurrent states that go with so many pages, on one rank."""
        return self.state_slots(pages) * _slot_bytes(layout)

    def total_bytes(self, layout: RankLayout, pages: int) -> int:
        return pages * self.page_bytes(layout) + self.state_bytes(layout, pages)

    def pages_for(self, length: int) -> int:
        """The fewest in which a sequence of `length` tokens runs. Page 0 is for padding."""
        chunk = self.limits.max_batch_tokens
        blocks = sum(kind.max_blocks(length, chunk) for kind in self.groups)
        return math.ceil(blocks / len(self.groups)) + 1

    @property
    def min_pages(self) -> int:
        """Enough for one sequence of full length."""
        return self.pages_for(self.limits.max_seq_len)

    @property
    def max_pages(self) -> int:
        """Enough for a whole batch of them, with the page that each keeps in hand. One prefills."""
        decoding = sum(kind.max_blocks(self.limits.max_seq_len, 1) for kind in self.groups)
        others = (self.limits.max_batch_size - 1) * math.ceil(decoding / len(self.groups))
        return self.min_pages + others + self.limits.max_batch_size

    def pages_within(self, layout: RankLayout, nbytes: int) -> int:
        """The pages that `nbytes` buy, but from `min_pages` to `max_pages`."""
        page, slot = self.page_bytes(layout), _slot_bytes(layout)
        more = range(self.min_pages + 1, self.max_pages + 1)
        return self.min_pages + bisect.bisect_right(
            more, nbytes, key=lambda pages: pages * page + self.state_slots(pages) * slot
        )

    def missing_bytes(self, layout: RankLayout, nbytes: int) -> int:
        """What `nbytes` lack for `min_pages`."""
        return max(self.total_bytes(layout, self.min_pages) - nbytes, 0)

    def longest_sequence(self, pages: int) -> int:
        """That runs in so many pages, up to max_seq_len."""
        lengths = range(1, self.limits.max_seq_len + 1)
        return bisect.bisect_right(lengths, pages, key=self.pages_for)

    def tokens_held(self, pages: int) -> int:
        """Of short sequences together, or of the longest alone if sliding layers make that more."""
        return max((pages - 1) * PAGE, self.longest_sequence(pages))


def choose_groups(
    ranks: list[dict[int, PagedCacheSpec]], max_seq_len: int
) -> tuple[CacheKind, ...]:
    """The fewest groups that fill their blocks well, or else those that fill them best."""
    sizes = Counter[CacheKind]()
    for layers in ranks:
        for layer in layers.values():
            sizes[layer.kind(max_seq_len)] += layer.values
    if not sizes:  # every layer is recurrent, so the blocks are empty and only count tokens
        return (FullAttention(),)

    def fill(groups: tuple[CacheKind, ...]) -> float:
        block = sum(
            max(_values(group) for group in _assign(layers, groups, max_seq_len))
            for layers in ranks
        )
        return min(size / (groups.count(kind) * block) for kind, size in sizes.items())

    best = groups = tuple(sizes)
    while fill(best) < _FULL_ENOUGH and len(groups) < _MAX_GROUPS:
        _, kind = max(
            ((size / groups.count(kind), kind) for kind, size in sizes.items()), key=lambda x: x[0]
        )
        groups += (kind,)
        best = max(best, groups, key=fill)
    return best


def _assign(
    layers: dict[int, PagedCacheSpec], groups: tuple[CacheKind, ...], max_seq_len: int
) -> list[dict[int, PagedCacheSpec]]:
    """Each layer goes to the emptiest group of its kind, the largest layers first."""
    assigned: list[dict[int, PagedCacheSpec]] = [{} for _ in groups]
    for index, layer in sorted(layers.items(), key=lambda item: -item[1].values):
        kind = layer.kind(max_seq_len)
        candidates = (one for one, its in zip(assigned, groups, strict=True) if its == kind)
        min(candidates, key=_values)[index] = layer
    return assigned


def _slot_bytes(layout: RankLayout) -> int:
    return _FLOAT32_BYTES * sum(state.values for state in layout.states().values())


def _values(group: dict[int, PagedCacheSpec]) -> int:
    return sum(layer.values for layer in group.values())
