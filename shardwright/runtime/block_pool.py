"""Who owns which page of the KV cache. A freed page keeps its contents until it is needed."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Page 0 is never given out: the padding of a CUDA graph writes there."""

    def __init__(self, pages: int) -> None:
        self._blank = list(range(pages - 1, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # named but unowned, oldest first
        self._ref_count = [0] * pages
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._ref_count[page] = 1
        return page

    def name(self, page: int, name: bytes) -> None:
        """Offer a full page to later sequences that begin with the same tokens."""
        if self._by_name.setdefault(name, page) == page:
            self._names[page] = name

    def match_prefix(self, names: Iterable[bytes]) -> list[int]:
        """Take a share in the pages with these names, up to the first that is not there."""
        pages = []
        for name in names:
            if (page := self._by_name.get(name)) is None:
                break
            self._idle.pop(page, None)
            self._ref_count[page] += 1
            pages.append(page)
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a prefix is no use without its start, so that goes last
            self._ref_count[page] -= 1
            if self._ref_count[page] == 0 and page in self._names:
                self._idle[page] = None
            elif self._ref_count[page] == 0:
                self._blank.append(page)
