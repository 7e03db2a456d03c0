"""A device on which a cache entry is a hash of all that it depends on."""

import copy
from collections import Counter

from hypothesis import strategies as st

from sparsegen.runtime.modes.evict.scheduler import BudgetScheduler
from sparsegen.runtime.scheduler.pages import PagePool
from sparsegen.runtime.scheduler.plan import PENDING, Draw, Read
from sparsegen.runtime.scheduler.scheduler import Limits, Scheduler
from sparsegen.runtime.scheduler.sequence import Sequence
from sparsegen.runtime.scheduler.tally import Tally

PAGE, BLOCK, STOP = 8, 4, 0


class FakeDevice:
    def __init__(self, wrong_every, eviction):
        """One sparse step in `wrong_every` gives another token than a dense one would."""
        self.wrong_every = wrong_every
        self.table, self.entries, self.summaries, self.last = {}, {}, {}, {}
        self.eviction, self.host, self.queries = eviction, [], {}

    def slot(self, request_slot, position):
        return self.table[request_slot, position // PAGE], position % PAGE

    def read(self, request_slot, positions):
        return tuple(self.entries[self.slot(request_slot, position)] for position in positions)

    def block(self, request_slot, index):
        return self.read(request_slot, range(index * BLOCK, (index + 1) * BLOCK))

    def in_pages(self, pages, count):
        return [self.entries.get((pages[i // PAGE], i % PAGE)) for i in range(count)]

    def evict(self, plan):
        if plan.offload:
            first, pages = plan.offload
            assert first in (0, len(self.host))
            self.host[first:] = self.in_pages(pages, len(pages) * PAGE)
        touched = Counter(page for c in plan.compactions for page in {*c.pages, *c.new_pages})
        for request_slot, count, from_host, pages, new_pages in plan.compactions:
            assert all(touched[page] == 1 for page in new_pages)  # they run at once
            held = self.host[:count] if from_host else self.in_pages(pages, count)
            latest = tuple(self.queries[request_slot][-self.eviction.window :])
            ranked = sorted(range(count), key=lambda i: hash((held[i], latest)))
            for place, index in enumerate(sorted(ranked[: self.eviction.survivors])):
                self.entries[new_pages[place // PAGE], place % PAGE] = held[index]

    def run(self, plan):
        self.evict(plan)
        self.queries |= {admission.request_slot: [] for admission in plan.admitted}
        self.table |= {(request_slot, index): page for request_slot, index, page in plan.new_pages}
        for request_slot, blocks in plan.stale_blocks:
            self.summaries |= {
                self.slot(request_slot, i * BLOCK): self.block(request_slot, i) for i in blocks
            }
        tokens, sampled = iter(plan.tokens), []
        for place, span in enumerate(plan.spans):
            offloaded = tuple(self.host[: span.evicted]) if place == plan.over_host else ()
            if span.read is Read.SPARSE:
                for index in range(span.start // BLOCK):
                    summary = self.summaries[self.slot(span.request_slot, index * BLOCK)]
                    assert summary == self.block(span.request_slot, index)
            for position in range(span.start, span.start + span.length):
                token = next(tokens)
                token = self.last[span.request_slot] if token == PENDING else token
                before = offloaded + self.read(span.request_slot, range(position - span.evicted))
                entry = hash((token, span.kept_blocks, before))
                self.entries[self.slot(span.request_slot, position - span.evicted)] = entry, token
                self.queries[span.request_slot].append(entry)
                if span.samples and span.start + span.length - position <= span.checks + 1:
                    is_exact = span.read is Read.FULL and all(
                        earlier == hash((fed, 0, before[:index]))
                        for index, (earlier, fed) in enumerate(before[-9:], max(position - 9, 0))
                    )
                    text = hash((token, *(fed for _, fed in before)))
                    is_right = is_exact or (span.drafts and entry % self.wrong_every)
                    sampled.append((text if is_right else entry) % 29)
            if span.samples:
                self.last[span.request_slot] = sampled[-1]
        return sampled


def simulate(
    policy,
    rows,
    pages=500,
    limits=None,
    prefix_caching=True,
    stop=STOP,
    wrong_every=4,
    eviction=None,
):
    """Plans a step ahead of its results, as the engine does."""
    pool, device = PagePool(pages, PAGE, prefix_caching), FakeDevice(wrong_every, eviction)
    limits = limits or Limits(64, 1000)
    parts = copy.copy(policy), pool, limits, Tally([None], BLOCK, 1 / BLOCK)
    scheduler = BudgetScheduler(*parts, eviction) if eviction else Scheduler(*parts)
    sequences = [Sequence(list(prompt), len(prompt) + answer, Draw()) for prompt, answer in rows]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.expects_more = False
    live, in_flight, plans = set(sequences), None, []
    for _ in range(5000):
        if not live:
            assert pool.available == pages
            return [sequence.tokens for sequence in sequences], scheduler.tally, plans
        shared = {page for page, n in Counter(p for s in live for p in s.pages).items() if n > 1}
        step = scheduler.next_step()
        held = {page for sequence in live for page in sequence.pages}
        assert len(held) + pool.available == pages
        assert len(step.plan.tokens) <= limits.step_tokens
        assert step.plan.spans or not (step.plan.compactions or step.plan.offload)
        launched = step, device.run(step.plan)
        reissued = {page for *_, page in step.plan.new_pages}
        for span in step.plan.spans:
            first = span.start - span.evicted
            written = {device.slot(span.request_slot, first + i)[0] for i in range(span.length)}
            assert not written & shared - reissued
        for sequence, row in scheduler.receive(*in_flight) if in_flight else ():
            if sequence in live:
                token = in_flight[1][row]
                sequence.tokens.append(token)
                if token == stop or len(sequence.tokens) == sequence.limit:
                    scheduler.end(sequence)
                    live.remove(sequence)
        in_flight = launched
        plans.append(step.plan)
    raise AssertionError("some rows never ended")


# Few kinds of prompt, so that they share prefixes.
PROMPTS = st.builds(
    lambda n, tail: [1] * n + tail, st.integers(1, 30), st.lists(st.integers(1, 2), max_size=9)
)
