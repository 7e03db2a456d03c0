"""Who holds which page of the cache, and which pages others may find and reuse."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from .plan import SCRATCH_PAGE


class PagePool:
    """A page that nobody holds stays findable until it is taken, longest idle first."""

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.clear()

    def clear(self) -> None:
        self._holders = [0] * (self.capacity + 1)
        self._blank = list(range(self.capacity, SCRATCH_PAGE, -1))
        self._expendable, self._idle = OrderedDict[int, None](), OrderedDict[int, None]()
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._expendable) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._expendable or self._idle).popitem(last=False)
            self._withdraw(page)
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._expendable.pop(page, None)
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: Iterable[int], is_expendable: bool = False) -> None:
        """is_expendable: unlikely to be looked for, so taken before the other idle pages"""
        idle = self._expendable if is_expendable else self._idle
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                idle[page] = None
            else:
                self._blank.append(page)

    def count_held(self, pages: Iterable[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def count_shared(self, pages: Iterable[int]) -> int:
        return sum(self._holders[page] > 1 for page in pages)

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)

    def publish(self, key: Hashable, page: int) -> None:
        """The page must not be written while it is on offer."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def writable(self, pages: list[int]) -> list[int]:
        """Each page, or another in its place if others may read it. The caller releases those.

        A published page that nobody shares is withdrawn if there is no other to spare.
        """
        spare, private = self.available - self.count_shared(pages), []
        for page in pages:
            is_shared = self._holders[page] > 1
            if is_shared or (page in self._key_of and spare > 0):
                spare -= not is_shared
                private.append(self.take())
            else:
                self._withdraw(page)
                private.append(page)
        return private

    def _withdraw(self, page: int) -> None:
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]
