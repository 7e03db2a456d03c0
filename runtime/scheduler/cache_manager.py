"""Which pages each sequence holds, in each group of layers.

A group is a set of layers with one page table. A full group holds a page for every `page_size`
tokens. A window group gives back those that have left its window. Pages are all of one size and
come from one pool, so short rows and long ones both fill the memory.
"""

from array import array
from bisect import bisect_right
from hashlib import blake2b
from itertools import chain, takewhile
from typing import NamedTuple

from .page_pool import PagePool
from .plan import SCRATCH_PAGE, Plan
from .sequence import Sequence

# A prompt is admitted only if its window groups have room for chunks of this many tokens.
LEAST_CHUNK = 2048
MOST_TOKENS = 2**31


class Prefix(NamedTuple):
    """The first tokens of a sequence that need not be computed."""

    tokens: int
    pages: list[list[int]]  # for each group, those that the next token reads
    branch: int = 0  # where the full groups' pages ended, which may be further on
    state: tuple[int, ...] = ()  # the pages of the recurrent layers' snapshot


class RowRoom(NamedTuple):
    """What one row may ask of the cache."""

    tokens: int
    # Given if a mode lets rows outgrow that: the longest prompt that it can then take in.
    outgrowing_prompt: int | None = None


class CacheManager:
    state_pages = 0  # that a sequence's recurrent state takes

    def __init__(
        self,
        pages: int,
        page_size: int,
        windows: list[int | None],
        prefix_caching: bool = True,
        rewind: int = 0,
    ) -> None:
        """windows: each group's; None for a full group
        rewind:  the most tokens that a sequence may compute again
        """
        self.pool, self.page_size, self.groups = PagePool(pages), page_size, len(windows)
        self.full_groups = [group for group, window in enumerate(windows) if not window]
        # For each window group, the pages before its own that a page's first token reads.
        self._behind = {group: self.pages_for(w - 1) for group, w in enumerate(windows) if w}
        self.prefix_caching, self._rewind = prefix_caching, rewind

    @property
    def has_windows(self) -> bool:
        return bool(self._behind)

    @property
    def tokens(self) -> int:
        """That fit if every layer keeps them all."""
        return self.pool.capacity // self.groups * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def row_pages(self, tokens: int, entries: int | None = None, chunk: int = 0) -> int:
        """The most that a row of so many tokens holds at once.

        entries: those that its full groups keep, if not all
        chunk:   the tokens that it computes in a step, if more than one
        """
        pages, ahead = self.pages_for(tokens), self.pages_for(max(self._rewind, chunk)) + 1
        held = len(self.full_groups) * (pages if entries is None else self.pages_for(entries))
        return held + sum(min(pages, behind + ahead) for behind in self._behind.values())

    def longest_row(self, windows_at: int | None = None) -> int:
        """The most tokens that one row can hold. windows_at: the row's length, if it is longer"""

        def pages(entries: int) -> int:
            return self.row_pages(windows_at or entries, entries)

        return max(bisect_right(range(MOST_TOKENS), self.pool.capacity, key=pages) - 1, 0)

    def find_prefix(self, sequence: Sequence, most_tokens: int) -> Prefix:
        """The longest that every group can serve."""
        count = most_tokens // self.page_size if self._shares(sequence) else 0
        full = {}
        for group in self.full_groups:
            found = (self._find(sequence, group, index) for index in range(count))
            full[group] = list(takewhile(bool, found))
            count = len(full[group])
        branch = count * self.page_size if full else 0
        while (gap := self._last_gap(sequence, count)) is not None:
            count = gap
        pages = [
            [self._find(sequence, group, at) for at in range(self._first(group, count), count)]
            if group in self._behind
            else full[group][:count]
            for group in range(self.groups)
        ]
        return Prefix(count * self.page_size, pages, branch)

    def pages_to_admit(self, sequence: Sequence, prefix: Prefix, entries: int) -> int:
        """That the pool would lose. The full groups take room for `entries` at once."""
        chunk = min(sequence.known - prefix.tokens, LEAST_CHUNK)
        needed = self.row_pages(sequence.known, entries, chunk)
        return needed - self.pool.count_held(chain(*prefix.pages))

    def admit(self, sequence: Sequence, prefix: Prefix, entries: int, plan: Plan) -> None:
        self.pool.share(chain(*prefix.pages))
        sequence.published = sequence.slid = count = prefix.tokens // self.page_size
        sequence.branch, tables = prefix.branch, []
        for group, shared in enumerate(prefix.pages):
            pages = [SCRATCH_PAGE] * self._first(group, count) + shared
            size = count + 1 if group in self._behind else self.pages_for(entries)
            tables.append(pages + [self.pool.take() for _ in range(size - len(pages))])
        self.remap(sequence, dict(enumerate(tables)), plan)

    def remap(self, sequence: Sequence, tables: dict[int, list[int]], plan: Plan) -> None:
        """Give these groups other pages. The caller has taken them, and releases the old ones."""
        assert sequence.slot is not None, "only a running sequence holds pages"
        sequence.pages |= tables
        plan.page_tables += [(group, sequence.slot, list(pages)) for group, pages in tables.items()]
        sequence.room = min(self._room(sequence, group) for group in sequence.pages)

    def grow(self, sequence: Sequence, end: int, plan: Plan) -> bool:
        """Take pages for the tokens before `end`, as far as they last. Returns whether they did."""
        assert sequence.slot is not None, "only a running sequence holds pages"
        while sequence.room < end:
            short = [g for g in sequence.pages if self._room(sequence, g) == sequence.room]
            if len(short) > self.pool.available:
                return False
            for group in short:
                pages = sequence.pages[group]
                pages.append(self.pool.take())
                plan.new_pages.append((group, sequence.slot, len(pages) - 1, pages[-1]))
            sequence.room = min(self._room(sequence, group) for group in sequence.pages)
        return True

    def slide(self, sequence: Sequence) -> None:
        """Free the pages that have left the windows. Call between steps, when no span reads them.

        Rectification and the check of drafts start again from `exact`, so the windows are kept
        behind that. They move a whole page at a time, since a prefix hit ends at a page's edge.
        """
        count = max(sequence.exact, sequence.computed - self._rewind) // self.page_size
        if count <= sequence.slid:
            return
        branch, prompt = sequence.branch // self.page_size, sequence.prompt // self.page_size
        for group, behind in self._behind.items():
            pages = sequence.pages[group]
            for index in range(self._first(group, sequence.slid), self._first(group, count)):
                # Other rows branch off where this one did, or close to the end of its prompt.
                is_sought = branch - behind <= index < branch or 0 < prompt - index <= 2 * behind
                self.pool.release([pages[index]], is_expendable=not is_sought)
                pages[index] = SCRATCH_PAGE
        sequence.slid = count

    def publish(self, sequence: Sequence) -> None:
        """Offer the whole pages below `exact`, which are never written again."""
        if not self._shares(sequence):
            return
        whole = min(sequence.exact, len(sequence.tokens)) // self.page_size
        for group, pages in sequence.pages.items():
            for index in range(max(sequence.published, self._first(group, sequence.slid)), whole):
                self.pool.publish((group, self._digest(sequence, index)), pages[index])
        sequence.published = whole

    def release(self, sequence: Sequence) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for pages in sequence.pages.values():
            self.pool.release(filter(None, reversed(pages)))
        sequence.pages = {}

    def _first(self, group: int, page: int) -> int:
        """The first page that the tokens from this page on read."""
        return max(page - self._behind.get(group, page), 0)

    def _room(self, sequence: Sequence, group: int) -> int:
        """The first position that has no slot in this group."""
        evicted = 0 if group in self._behind else sequence.evicted
        return len(sequence.pages[group]) * self.page_size + evicted

    def _last_gap(self, sequence: Sequence, count: int) -> int | None:
        """The last page that a window group lacks, of those that follow from a hit of `count`."""
        for index in reversed(range(max(count - max(self._behind.values(), default=0), 0), count)):
            readers = (group for group, behind in self._behind.items() if index >= count - behind)
            if not all(self._find(sequence, group, index) for group in readers):
                return index
        return None

    def _find(self, sequence: Sequence, group: int, index: int) -> int:
        """SCRATCH_PAGE, which is false, if the group has no such page."""
        return self.pool.find((group, self._digest(sequence, index))) or SCRATCH_PAGE

    def _shares(self, sequence: Sequence) -> bool:
        return sequence.shares_pages and (self.prefix_caching or bool(sequence.kin))

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        """Names a page by its tokens, all before them, the adapter, and how they are prefilled."""
        digests, root = sequence.digests, b"" if self.prefix_caching else sequence.kin
        while len(digests) <= index:
            start = len(digests) * self.page_size
            tokens = array("i", sequence.tokens[start : start + self.page_size])
            if (sparse := sequence.sparse_prompt - start) > 0:
                tokens.append(min(sparse, self.page_size))
            before = digests[-1] if digests else sequence.adapter.to_bytes(4) + root
            digests.append(blake2b(before + tokens.tobytes(), digest_size=16).digest())
        return digests[index]
