"""The sizes of a parallel layout, and the arithmetic of dividing a range among ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parallel:
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def ranks(self) -> int:
        """The ranks of one replica, which are the ones that have files."""
        return self.tp * self.pp

    @property
    def world(self) -> int:
        return self.ranks * self.dp


@dataclass(frozen=True)
class TPRank:
    """A rank's place in its tensor-parallel group."""

    rank: int
    size: int

    def share(self, count: int) -> range:
        """This rank's part of `count` items."""
        return split_evenly(range(count), self.size)[self.rank]


UNSPLIT = TPRank(rank=0, size=1)


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive pieces whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(len(items), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[edges[part] : edges[part + 1]] for part in range(parts)]


def features_of(units: range, width: int) -> range:
    """The features that belong to some units, such as heads, of `width` features each."""
    return range(units.start * width, units.stop * width)
