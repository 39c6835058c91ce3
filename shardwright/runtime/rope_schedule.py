"""Which rope frequencies a sequence has, where they depend on its length.

Longrope, dynamic NTK and stepped NTK scale the frequencies once a sequence is past the trained
length. The KV of every layer depends on them, so a change means computing the sequence again.
"""

import bisect
from collections.abc import Iterable
from functools import lru_cache

from shardwright.models.rope import Rope
from shardwright.runtime.step import Frequencies

_MAX_DRIFT = 9 / 8
"""Dynamic NTK changes at every token. A sequence keeps its frequencies until one of them is this
many times what its length calls for, so the work of computing it again stays linear in its length.
"""


class RopeSchedule:
    def __init__(self, ropes: Iterable[Rope], max_seq_len: int) -> None:
        self._ropes, self._max_seq_len = tuple(ropes), max_seq_len
        self._scaled = [
            rope for rope in self._ropes if rope.frequencies(1) != rope.frequencies(max_seq_len)
        ]
        trained = (rope.original_max_position_embeddings for rope in self._scaled)
        self._unscaled_length = min(trained, default=max_seq_len)
        self._memoized = lru_cache(256)(self._compute)

    def at(self, length: int) -> tuple[Frequencies, int]:
        """The frequencies for this length, and the longest that a sequence may grow on them."""
        return self._memoized(max(length, self._unscaled_length))

    def _compute(self, length: int) -> tuple[Frequencies, int]:
        limits = (self._limit(rope, length) for rope in self._scaled)
        frequencies = tuple(rope.frequencies(length) for rope in self._ropes)
        return frequencies, min(limits, default=self._max_seq_len)

    def _limit(self, rope: Rope, length: int) -> int:
        if length <= rope.original_max_position_embeddings:
            return rope.original_max_position_embeddings
        kept = rope.frequencies(length)

        def drift(longer: int) -> float:
            return max(old / new for old, new in zip(kept, rope.frequencies(longer), strict=True))

        longer = range(length + 1, self._max_seq_len + 1)
        return length + bisect.bisect_right(longer, _MAX_DRIFT, key=drift)
