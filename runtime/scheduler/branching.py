"""Scheduling for a model with recurrent layers, whose prefix hits need a snapshot of the state.

A snapshot is as large as many pages, so one is taken only where another row is likely to start. A
prefill pauses there, and the rows that want the snapshot let others go first until it is made.
"""

import heapq
from collections import Counter

from .cache_manager import Prefix
from .plan import Span
from .policy import Policy
from .scheduler import Limits, Scheduler, Step
from .sequence import Sequence
from .states import Role, StateCacheManager
from .tally import Tally


class BranchingScheduler(Scheduler):
    def __init__(
        self, policy: Policy, cache: StateCacheManager, limits: Limits, tally: Tally
    ) -> None:
        super().__init__(policy, cache, limits, tally)
        self._states = cache
        self._sought: dict[Sequence, list[bytes]] = {}  # where each waiting sequence could start
        self._seekers = Counter[bytes]()  # of each such place
        self._promised: set[bytes] = set()  # the snapshots that running sequences will take
        self._deferred: list[tuple[tuple[int, ...], Sequence]] = []

    def end(self, sequence: Sequence) -> None:
        self._stop_seeking(sequence)
        super().end(sequence)

    def next_step(self) -> Step:
        self._promised.clear()
        for sequence in self._running:
            if Role.SNAPSHOT in sequence.states:
                self._states.drop_snapshot(sequence)
            if sequence.branches:
                if sequence.branches.pop(sequence.exact, None):
                    self._states.take_snapshot(sequence)
                self._promised.update(sequence.branches.values())
        return super().next_step()

    def _admit(self, step: Step) -> None:
        super()._admit(step)
        while self._deferred:
            heapq.heappush(self._waiting, self._deferred.pop())

    def _admit_first(self, step: Step) -> bool:
        if len(self._deferred) >= len(self._free_slots):  # those are kept for them
            return False
        if self._promised.isdisjoint(self._sought[self._waiting[0][1]]):
            return super()._admit_first(step)
        self._deferred.append(heapq.heappop(self._waiting))
        return True

    def _can_admit(self, sequence: Sequence, pages: int) -> bool:
        is_followed = any(self._seekers[edge] > 1 for edge in self._sought[sequence][:1])
        snapshots = len(self._promised) + is_followed
        return super()._can_admit(sequence, pages + snapshots * self._states.state_pages)

    def _start(self, step: Step, sequence: Sequence, prefix: Prefix, entries: int) -> None:
        self._stop_seeking(sequence)
        super()._start(step, sequence, prefix, entries)
        sequence.branches = self._branches(sequence, prefix)
        self._promised.update(sequence.branches.values())

    def _branches(self, sequence: Sequence, prefix: Prefix) -> dict[int, bytes]:
        """Where a waiting row parts from its prompt, or it parted from an earlier row's.

        A later row may also go on from its prompt's end. That is worth a snapshot if the prompt's
        pages outnumber the snapshot's.
        """
        edges, size = self._edges(sequence, sequence.prompt - 1), self.cache.page_size
        may_go_on = self.cache.prefix_caching and not sequence.endings
        is_long = may_go_on and len(edges) >= self._states.state_pages
        seekers = [*(self._seekers[edge] for edge in edges), -is_long]
        return {
            (index + 1) * size: edges[index]
            for index in range(prefix.tokens // size, len(edges))
            if seekers[index] > seekers[index + 1] or (index + 1) * size == prefix.branch
        }

    def _commit(self, step: Step, sequence: Sequence, span: Span) -> None:
        if sequence.branches and (length := min(sequence.branches) - span.start) < span.length:
            span = span._replace(length=length, samples=False)
        self._states.route(sequence, span, step.plan)
        super()._commit(step, sequence, span)

    def _wait(self, sequence: Sequence) -> None:
        super()._wait(sequence)
        reusable = sequence.scored if sequence.is_scoring else sequence.prompt - 1
        self._sought[sequence] = self._edges(sequence, reusable)
        self._seekers.update(self._sought[sequence])

    def _stop_seeking(self, sequence: Sequence) -> None:
        for edge in self._sought.pop(sequence, ()):
            if (others := self._seekers.pop(edge) - 1) > 0:
                self._seekers[edge] = others

    def _edges(self, sequence: Sequence, tokens: int) -> list[bytes]:
        return [] if self.skips_prefill else self._states.edges(sequence, tokens)
