"""Scheduling under a budget: when a sequence pauses to evict, and into which pages.

A sequence is fed a chunk at a time. The first is its prompt, or a budget's worth of tokens if that
is more or prompts are compressed. Each eviction then makes room for `evict_every` more. Chunks end
where the sequence's own lengths say, so a preempted one replays the very same evictions.

A prompt that outgrows the whole cache passes through a few pages to the host. It is still read in
full, and evicted from as if it had fitted.
"""

from ...config.settings import Eviction
from ...scheduler.pages import PagePool
from ...scheduler.plan import Compaction, Offload, Span
from ...scheduler.policies import Policy
from ...scheduler.scheduler import Limits, Scheduler, Step
from ...scheduler.sequence import Sequence
from ...scheduler.tally import Tally
from .ranges import ChunkRanges


class BudgetScheduler(Scheduler):
    def __init__(
        self, policy: Policy, pool: PagePool, limits: Limits, tally: Tally, eviction: Eviction
    ) -> None:
        super().__init__(policy, pool, limits, tally)
        self._eviction = eviction
        self._budget_pages = pool.pages_for(eviction.kv_budget)
        step_pages = min(pool.pages_for(limits.step_tokens), pool.capacity)
        self._offloaded_chunk = max(self._budget_pages, step_pages) * pool.page_size

    def first_chunk(self, prompt: int) -> int:
        budget = self._eviction.kv_budget
        if self._eviction.compress_prompts:
            return budget
        return self._offloaded_chunk if prompt > self.pool.tokens else max(budget, prompt)

    def _prepare(self, sequence: Sequence) -> tuple[int, int]:
        chunk, is_compressed = self.first_chunk(sequence.prompt), self._eviction.compress_prompts
        sequence.ranges = ChunkRanges()
        sequence.ranges.register(chunk, self.pool.tokens)
        sequence.is_offloading = chunk < sequence.prompt and not is_compressed
        reusable = sequence.known - 1
        if sequence.limit - 1 > chunk:  # it will need the queries that a shared page would spare
            reusable = min(reusable, chunk - self._eviction.window)
        return min(sequence.known, chunk), 0 if sequence.is_offloading else reusable

    def _can_admit(self, sequence: Sequence, pages: int) -> bool:
        """By the budget: rows that will reach it must all fit when they do."""
        running = self._running
        if sequence.is_offloading and any(other.is_offloading for other in running):
            return False  # the host holds one prompt at a time
        bound = sum(row.limit - 1 > self._eviction.kv_budget for row in (*running, sequence))
        if bound * self._budget_pages > self.pool.capacity:
            return False
        growing = sum(len(other.pages) < self._budget_pages for other in running)
        return pages + growing <= self.pool.available

    def _start(self, step: Step, sequence: Sequence, shared: list[int], pages: int) -> None:
        super()._start(step, sequence, shared, pages)
        if sequence.counts_hits and self.first_chunk(sequence.prompt) < sequence.prompt:
            self.tally.offloaded_prompts += sequence.is_offloading
            self.tally.compressed_prompts += not sequence.is_offloading

    def _commit(self, step: Step, sequence: Sequence, span: Span) -> None:
        if sequence.is_offloading and span.evicted:
            step.plan.over_host = len(step.plan.spans)
        super()._commit(step, sequence, span)

    def _is_held(self, sequence: Sequence) -> bool:
        return _is_paused(sequence) or super()._is_held(sequence)

    def _decode(self, step: Step) -> tuple[list[Sequence], list[Sequence]]:
        # A step's compactions run at once, so none may be given a page that another one reads.
        vacated: list[int] = []
        for sequence in [row for row in self._running if _is_paused(row)]:
            is_done = sequence.known == sequence.limit
            if sequence.request_slot is None or is_done or super()._is_held(sequence):
                continue
            if sequence.is_offloading and sequence.computed < sequence.prompt:
                self._offload(step, sequence)
            elif self._has_private_room(step, sequence):
                vacated += self._compact(step, sequence)
        self.pool.release(vacated)
        return super()._decode(step)

    def _offload(self, step: Step, sequence: Sequence) -> None:
        ranges = _ranges(sequence)
        step.plan.offload = Offload(ranges.evicted, sequence.pages)
        ranges.compact(range(ranges.free), survivors=0)
        chunk = self._offloaded_chunk
        ranges.register(min(chunk, sequence.prompt - ranges.seen), capacity=chunk)

    def _pages_after(self, sequence: Sequence) -> list[int]:
        """Those of its pages that the survivors and the known part of the next chunk would take."""
        eviction = self._eviction
        tokens = min(eviction.survivors + sequence.known - sequence.computed, eviction.kv_budget)
        return sequence.pages[: self.pool.pages_for(tokens)]

    def _has_private_room(self, step: Step, sequence: Sequence) -> bool:
        """Shared pages cannot be written, so each needs another in its place."""
        while self.pool.count_shared(self._pages_after(sequence)) > self.pool.available:
            # If this step vacates pages, the next may have enough.
            if step.plan.compactions or self._preempt_youngest() is sequence:
                return False
        return True

    def _compact(self, step: Step, sequence: Sequence) -> list[int]:
        """Returns the pages that the sequence no longer needs."""
        eviction, old, from_host = self._eviction, sequence.pages, sequence.is_offloading
        if from_host:
            step.plan.offload = Offload(_ranges(sequence).evicted, old)
            sequence.ranges, sequence.is_offloading = ChunkRanges(), False
            sequence.ranges.register(sequence.prompt, capacity=sequence.prompt)
        ranges, request_slot = _ranges(sequence), self._running[sequence]
        sequence.pages = new = self.pool.writable(self._pages_after(sequence))
        step.plan.compactions.append(
            Compaction(request_slot, ranges.free, from_host, old, list(new))
        )
        step.plan.new_pages += [(request_slot, *entry) for entry in enumerate(new)]
        self.tally.count_eviction(ranges.free, eviction.survivors)

        candidates = eviction.candidates(ranges.free)
        ranges.compact(candidates, len(candidates) - (ranges.free - eviction.survivors))
        ranges.register(eviction.interval, eviction.kv_budget)
        kept = set(new)
        return [page for page in old if page not in kept]


def _ranges(sequence: Sequence) -> ChunkRanges:
    assert sequence.ranges, "a sequence gets its ranges before its request slot"
    return sequence.ranges


def _is_paused(sequence: Sequence) -> bool:
    return sequence.computed == _ranges(sequence).seen
