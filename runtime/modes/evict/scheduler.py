"""Scheduling under a budget: when a sequence pauses to evict, and into which pages.

A sequence is fed a chunk at a time. The first is its prompt, or a budget's worth of tokens if that
is more or prompts are compressed. Each eviction then makes room for `evict_every` more. Chunks end
where the sequence's own lengths say, so a preempted one replays the very same evictions.

A prompt that outgrows the whole cache passes through a few pages to the host. It is still read in
full, and evicted from as if it had fitted.

All this concerns the full layers. Window layers slide as they always do.
"""

from itertools import chain, islice

from ...config.settings import Eviction
from ...scheduler.cache_manager import CacheManager, Prefix
from ...scheduler.plan import Read, Span
from ...scheduler.policy import Policy
from ...scheduler.scheduler import Limits, Scheduler, Step
from ...scheduler.sequence import Sequence
from ...scheduler.tally import Tally
from .chores import Compaction, Offload, OverHost
from .ranges import ChunkRanges


class Bounded(Policy):
    """Full attention to what eviction has left, up to the end of the sequence's last chunk."""

    def __init__(self, chunks: dict[Sequence, ChunkRanges]) -> None:
        self._chunks = chunks

    def next_span(self, sequence: Sequence, slot: int, budget: int) -> Span:
        start = sequence.computed
        end = min(sequence.known, self._chunks[sequence].seen, start + budget)
        samples = end == sequence.known
        return Span(slot, start, end - start, Read.FULL, 0, samples, 0, sequence.evicted)


class BudgetScheduler(Scheduler):
    def __init__(
        self, cache: CacheManager, limits: Limits, tally: Tally, eviction: Eviction, max_len: int
    ) -> None:
        self._chunks: dict[Sequence, ChunkRanges] = {}  # of the running sequences
        super().__init__(Bounded(self._chunks), cache, limits, tally)
        self._eviction = eviction
        self._most_entries = cache.longest_row(windows_at=max_len)
        self._offloading: Sequence | None = None  # the host holds one prompt at a time
        chunk = max(eviction.kv_budget, min(limits.step_tokens, self._most_entries))
        self._offloaded_chunk = cache.pages_for(chunk) * cache.page_size

    def first_chunk(self, prompt: int) -> int:
        """The tokens that a sequence may take in before any leave its pages."""
        budget = self._eviction.kv_budget
        if self._eviction.compress_prompts:
            return budget
        return self._offloaded_chunk if prompt > self._most_entries else max(budget, prompt)

    def _offloads(self, sequence: Sequence) -> bool:
        return sequence.prompt > self._most_entries and not self._eviction.compress_prompts

    def _prepare(self, sequence: Sequence) -> tuple[int, int]:
        chunk, reusable = self.first_chunk(sequence.prompt), sequence.known - 1
        sequence.shares_pages = not self._offloads(sequence)  # its pages are written over and over
        if sequence.limit - 1 > chunk:  # it will need the queries that a shared page would spare
            reusable = min(reusable, chunk - self._eviction.window)
        return min(sequence.known, chunk), reusable

    def _can_admit(self, sequence: Sequence, pages: int) -> bool:
        """By the budget: rows that will reach it must all fit when they do."""
        cache, budget, running = self.cache, self._eviction.kv_budget, self._running
        if self._offloading and self._offloads(sequence):
            return False
        bound = (row for row in (*running, sequence) if row.limit - 1 > budget)
        if sum(cache.row_pages(row.limit - 1, budget) for row in bound) > cache.pool.capacity:
            return False
        growing = sum(row.room - row.evicted < budget for row in running) * len(cache.full_groups)
        sliding = len(running) * (cache.groups - len(cache.full_groups))
        return pages + growing + sliding <= cache.pool.available

    def _start(self, step: Step, sequence: Sequence, prefix: Prefix, entries: int) -> None:
        super()._start(step, sequence, prefix, entries)
        chunk, offloads = self.first_chunk(sequence.prompt), self._offloads(sequence)
        self._chunks[sequence] = ChunkRanges()
        self._chunks[sequence].register(chunk, self._most_entries)
        if offloads:
            self._offloading = sequence
        if sequence.counts_hits and chunk < sequence.prompt:
            self.tally.offloaded_prompts += offloads
            self.tally.compressed_prompts += not offloads

    def _stop(self, sequence: Sequence) -> None:
        super()._stop(sequence)
        del self._chunks[sequence]
        if sequence is self._offloading:
            self._offloading = None

    def _commit(self, step: Step, sequence: Sequence, span: Span) -> None:
        if sequence is self._offloading and span.evicted:
            step.plan.chores.append(OverHost(len(step.plan.spans)))
            step.plan.is_replayable = False
        super()._commit(step, sequence, span)

    def _is_paused(self, sequence: Sequence) -> bool:
        return sequence.computed == self._chunks[sequence].seen

    def _is_held(self, sequence: Sequence) -> bool:
        return self._is_paused(sequence) or super()._is_held(sequence)

    def _decode(self, step: Step) -> tuple[list[Sequence], list[Sequence]]:
        # A step's compactions run at once, so none may be given a page that another one reads.
        vacated: list[int] = []
        for sequence in list(filter(self._is_paused, self._running)):
            is_done = sequence.known == sequence.limit
            if sequence.slot is None or is_done or super()._is_held(sequence):
                continue
            if sequence is self._offloading and sequence.computed < sequence.prompt:
                self._offload(step, sequence)
            elif self._has_private_room(step, sequence):
                vacated += self._compact(step, sequence)
        self.cache.pool.release(reversed(vacated))
        return super()._decode(step)

    def _full_pages(self, sequence: Sequence, most: int | None = None) -> dict[int, list[int]]:
        return {group: sequence.pages[group][:most] for group in self.cache.full_groups}

    def _offload(self, step: Step, sequence: Sequence) -> None:
        chunks, size = self._chunks[sequence], self._offloaded_chunk
        pages = self._full_pages(sequence)
        step.plan.chores.append(Offload(chunks.evicted, pages))
        chunks.compact(range(chunks.free), survivors=0)
        chunks.register(min(size, sequence.prompt - chunks.seen), capacity=size)
        sequence.evicted = chunks.evicted
        self.cache.remap(sequence, pages, step.plan)

    def _pages_after(self, sequence: Sequence) -> list[int]:
        """Those of its pages that the survivors and the known part of the next chunk would take."""
        eviction = self._eviction
        tokens = min(eviction.survivors + sequence.known - sequence.computed, eviction.kv_budget)
        return list(chain(*self._full_pages(sequence, self.cache.pages_for(tokens)).values()))

    def _has_private_room(self, step: Step, sequence: Sequence) -> bool:
        """Shared pages cannot be written, so each needs another in its place."""
        pool = self.cache.pool
        while pool.count_shared(self._pages_after(sequence)) > pool.available:
            # If this step vacates pages, the next may have enough.
            is_vacating = any(isinstance(chore, Compaction) for chore in step.plan.chores)
            if is_vacating or self._preempt_youngest() is sequence:
                return False
        return True

    def _compact(self, step: Step, sequence: Sequence) -> list[int]:
        """Returns the pages that the sequence no longer needs."""
        eviction, old, chores = self._eviction, self._full_pages(sequence), step.plan.chores
        if from_host := sequence is self._offloading:
            chores.append(Offload(sequence.evicted, old))
            self._chunks[sequence], self._offloading = ChunkRanges(), None
            self._chunks[sequence].register(sequence.prompt, capacity=sequence.prompt)
        private = self.cache.pool.writable(self._pages_after(sequence))
        chunks, unclaimed = self._chunks[sequence], iter(private)
        new = {group: list(islice(unclaimed, len(private) // len(old))) for group in old}
        chores.append(Compaction(self._running[sequence], chunks.free, from_host, old, new))
        self.tally.count_eviction(chunks.free, eviction.survivors)

        candidates = eviction.candidates(chunks.free)
        chunks.compact(candidates, len(candidates) - (chunks.free - eviction.survivors))
        chunks.register(eviction.interval, eviction.kv_budget)
        sequence.evicted = chunks.evicted
        self.cache.remap(sequence, {group: list(pages) for group, pages in new.items()}, step.plan)
        kept = set(private)
        return [page for page in chain(*old.values()) if page not in kept]
