"""Who holds which page of the cache, and which pages hold a prefix that others may reuse."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from .plan import SCRATCH_PAGE
from .sequence import Sequence


class PagePool:
    def __init__(self, pages: int, page_size: int, prefix_caching: bool) -> None:
        self.capacity = pages
        self.page_size = page_size
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        self._holders = [0] * (self.capacity + 1)
        self._blank = list(range(self.capacity, SCRATCH_PAGE, -1))
        self._idle = OrderedDict[int, None]()  # published, held by nobody; longest idle first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def tokens(self) -> int:
        return self.capacity * self.page_size

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self._withdraw(page)
        self._holders[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def count_held(self, pages: list[int]) -> int:
        return sum(self._holders[page] > 0 for page in pages)

    def count_shared(self, pages: list[int]) -> int:
        return sum(self._holders[page] > 1 for page in pages)

    def writable(self, pages: list[int]) -> list[int]:
        """Each page, or another in its place if others may read it. The caller releases those.

        A published page that nobody shares is withdrawn if there is no other to spare.
        """
        spare, private = self.available - self.count_shared(pages), []
        for page in pages:
            is_shared = self._holders[page] > 1
            if is_shared or (page in self._digest_of and spare > 0):
                spare -= not is_shared
                private.append(self.take())
            else:
                self._withdraw(page)
                private.append(page)
        return private

    def find_prefix(self, sequence: Sequence, most_tokens: int) -> list[int]:
        """The published pages that hold the sequence's first tokens."""
        found = []
        for index in range(most_tokens // self.page_size if self._shares(sequence) else 0):
            page = self._page_of.get(self._digest(sequence, index))
            if page is None:
                break
            found.append(page)
        return found

    def publish(self, sequence: Sequence) -> None:
        """Offer whole pages below `exact`. They are not written while on offer."""
        if not self._shares(sequence):
            return
        whole = min(sequence.exact, len(sequence.tokens)) // self.page_size
        for index in range(sequence.published, whole):
            digest = self._digest(sequence, index)
            if digest not in self._page_of:
                self._page_of[digest] = sequence.pages[index]
                self._digest_of[sequence.pages[index]] = digest
        sequence.published = whole

    def _withdraw(self, page: int) -> None:
        if page in self._digest_of:
            del self._page_of[self._digest_of.pop(page)]

    def _shares(self, sequence: Sequence) -> bool:
        return self._prefix_caching or bool(sequence.kin)

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Names a page by its tokens and all before them."""
        digests, root = sequence.digests, b"" if self._prefix_caching else sequence.kin
        while len(digests) <= index:
            start = len(digests) * self.page_size
            tokens = array("i", sequence.tokens[start : start + self.page_size])
            before = digests[-1] if digests else root
            digests.append(blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return digests[index]
