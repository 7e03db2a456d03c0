"""The pages that hold a sequence's recurrent state.

A state takes a fixed number of pages from the pool that holds keys and values. It cannot be rewound
and is never copied: a span reads one state and writes the same one or another.
"""

from enum import IntEnum
from itertools import chain

from .cache_manager import CacheManager, Prefix
from .plan import Plan, Read, Span
from .sequence import Sequence


class Role(IntEnum):
    """Of a state, for its sequence."""

    NONE = 0  # reads as zeros, and keeps nothing
    EXACT = 1  # at `exact`
    SPARSE = 2  # at `computed`, where sparse steps have taken it
    SNAPSHOT = 3  # at `exact`, but in the prefix cache, so it is only read


def state_number(slot: int, role: int) -> int:
    """Its row in the runner's table, or 0 for no state. The scratch slot has none."""
    return role and slot * (len(Role) - 1) + role - 1


class StateCacheManager(CacheManager):
    def __init__(
        self,
        pages: int,
        page_size: int,
        windows: list[int | None],
        prefix_caching: bool,
        rewind: int,
        state_pages: int,
        sparse_from: int,
    ) -> None:
        """sparse_from: no shorter row reads sparsely, which takes a second state"""
        super().__init__(pages, page_size, windows, prefix_caching, rewind)
        self.state_pages, self._sparse_from = state_pages, sparse_from

    def row_pages(self, tokens: int, entries: int | None = None, chunk: int = 0) -> int:
        return (
            super().row_pages(tokens, entries, chunk) + self._states_of(tokens) * self.state_pages
        )

    def find_prefix(self, sequence: Sequence, most_tokens: int) -> Prefix:
        prefix = super().find_prefix(sequence, most_tokens * self._fits_snapshot(sequence))
        return prefix._replace(state=self._snapshot(sequence, prefix.tokens // self.page_size))

    def pages_to_admit(self, sequence: Sequence, prefix: Prefix, entries: int) -> int:
        states = len(_roles(sequence)) - self._states_of(sequence.known)
        snapshot = len(prefix.state) - self.pool.count_held(prefix.state)
        needed = super().pages_to_admit(sequence, prefix, entries)
        return needed + states * self.state_pages + snapshot

    def admit(self, sequence: Sequence, prefix: Prefix, entries: int, plan: Plan) -> None:
        self.pool.share(prefix.state)
        super().admit(sequence, prefix, entries, plan)
        sequence.states = {role: self._take_state() for role in _roles(sequence)}
        sequence.origin, sequence.state_at = Role.NONE, prefix.tokens
        if prefix.state:
            sequence.states[Role.SNAPSHOT], sequence.origin = list(prefix.state), Role.SNAPSHOT

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.pool.release(chain(*sequence.states.values()))
        sequence.states = {}

    def route(self, sequence: Sequence, span: Span, plan: Plan) -> None:
        """Say which state the span reads and which it writes. Call before it is applied."""
        slot, source = span.slot, sequence.origin
        if source != Role.EXACT:  # its states are new
            held = sequence.states.items()
            plan.state_pages += [(state_number(slot, role), pages) for role, pages in held]
            sequence.origin = Role.EXACT
        if accepted := sequence.exact - sequence.state_at:
            plan.accepted.append((slot, accepted))
            sequence.state_at = sequence.exact
        if span.read is Read.SPARSE:
            source, target = Role.SPARSE if span.start > sequence.exact else source, Role.SPARSE
        elif span.drafts:  # how far the state should go is known only with the verdicts
            target = Role.NONE
        else:
            target, sequence.state_at = Role.EXACT, span.start + span.length
        plan.states.append((state_number(slot, source), state_number(slot, target)))

    def drop_snapshot(self, sequence: Sequence) -> None:
        """If it has been read. Call between steps."""
        if sequence.origin == Role.EXACT:
            self.pool.release(sequence.states.pop(Role.SNAPSHOT, ()))

    def take_snapshot(self, sequence: Sequence) -> None:
        """Hand its state to the prefix cache, if another one fits. Call between steps."""
        if self.pool.available < self.state_pages:
            return
        digest = self._digest(sequence, sequence.exact // self.page_size - 1)
        snapshot = sequence.states[Role.SNAPSHOT] = sequence.states[Role.EXACT]
        sequence.states[Role.EXACT], sequence.origin = self._take_state(), Role.SNAPSHOT
        for index, page in enumerate(snapshot):
            self.pool.publish((Role.SNAPSHOT, index, digest), page)

    def edges(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Names for the ends of its pages, within so many tokens, if it can share a state."""
        count = tokens // self.page_size
        if not (count and self._shares(sequence) and self._fits_snapshot(sequence)):
            return []
        self._digest(sequence, count - 1)
        return sequence.digests[:count]

    def _states_of(self, tokens: int) -> int:
        return 1 + (tokens >= self._sparse_from)

    def _fits_snapshot(self, sequence: Sequence) -> bool:
        """Beside all else that it may need."""
        return self.row_pages(sequence.limit - 1) + self.state_pages <= self.pool.capacity

    def _take_state(self) -> list[int]:
        return [self.pool.take() for _ in range(self.state_pages)]

    def _snapshot(self, sequence: Sequence, count: int) -> tuple[int, ...]:
        """The state after so many pages of tokens, if all of it is still there."""
        pages = []
        for index in range(self.state_pages if count else 0):
            page = self.pool.find((Role.SNAPSHOT, index, self._digest(sequence, count - 1)))
            if page is None:
                return ()
            pages.append(page)
        return tuple(pages)

    def _last_gap(self, sequence: Sequence, count: int) -> int | None:
        if count and not self._snapshot(sequence, count):
            return count - 1
        return super()._last_gap(sequence, count)


def _roles(sequence: Sequence) -> list[Role]:
    """Of the states that are its own."""
    return [Role.EXACT, Role.SPARSE][: 1 + (sequence.limit - 1 > sequence.first_sparse)]
