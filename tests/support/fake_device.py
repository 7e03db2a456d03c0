"""A device on which a cache entry is a hash of all that it depends on. Each group is one layer."""

import copy
import functools
from collections import Counter

from hypothesis import strategies as st

from sparsegen.runtime.modes.evict.chores import Compaction, Offload, OverHost
from sparsegen.runtime.modes.evict.scheduler import BudgetScheduler
from sparsegen.runtime.modes.sparse.policy import StaleBlocks
from sparsegen.runtime.scheduler.branching import BranchingScheduler
from sparsegen.runtime.scheduler.cache_manager import CacheManager
from sparsegen.runtime.scheduler.plan import PENDING, SCRATCH_PAGE, Draw, Read
from sparsegen.runtime.scheduler.policy import Policy
from sparsegen.runtime.scheduler.scheduler import Limits, Scheduler
from sparsegen.runtime.scheduler.sequence import Sequence
from sparsegen.runtime.scheduler.states import Role, StateCacheManager, state_number
from sparsegen.runtime.scheduler.tally import Tally

PAGE, BLOCK, STOP, MAX_LEN = 8, 4, 0, 1000


def chores(plan, kind):
    return [chore for chore in plan.chores if isinstance(chore, kind)]


class FakeStates:
    """A state is whether it is exact, and a hash of its tokens. It fills its pages."""

    def __init__(self, entries):
        self.entries, self.pages, self.checked = entries, {0: []}, {}

    def read(self, number):
        held = {self.entries[page, place] for page in self.pages[number] for place in range(PAGE)}
        assert len(held) <= 1
        return held.pop() if held else (True, 0)

    def write(self, number, state):
        self.entries |= {(page, i): state for page in self.pages[number] for i in range(PAGE)}

    def prepare(self, plan):
        self.pages |= {number: list(pages) for number, pages in plan.state_pages}
        for slot, count in plan.accepted:
            number = state_number(slot, Role.EXACT)
            self.write(
                number, functools.reduce(taken_in, self.checked[slot][:count], self.read(number))
            )
        used = Counter(
            x for pair in plan.states for number in set(pair) for x in self.pages[number]
        )
        written = (page for _, target in plan.states for page in self.pages[target])
        assert all(used[page] == 1 for page in written)  # the spans run at once


def taken_in(state, fed):
    return state[0] and fed[0], hash((state[1], fed[1]))


class FakeDevice:
    def __init__(self, windows, wrong_every, eviction):
        """One sparse step in `wrong_every` gives another token than a dense one would."""
        self.windows, self.wrong_every, self.eviction = windows, wrong_every, eviction
        self.full = [group for group, window in enumerate(windows) if not window]
        self.table, self.entries, self.summaries, self.last = {}, {}, {}, {}
        self.host, self.queries = {group: [] for group in self.full}, {}
        self.states = FakeStates(self.entries)

    def place(self, group, slot, index):
        page = self.table[group, slot, index // PAGE]
        assert page != SCRATCH_PAGE
        return page, index % PAGE

    def read(self, group, slot, indices):
        return tuple(self.entries[self.place(group, slot, index)] for index in indices)

    def block(self, group, slot, index):
        return self.read(group, slot, range(index * BLOCK, (index + 1) * BLOCK))

    def in_pages(self, pages, count):
        return [self.entries.get((pages[i // PAGE], i % PAGE)) for i in range(count)]

    def evict(self, plan, group):
        host, compactions = self.host[group], chores(plan, Compaction)
        for first, pages in chores(plan, Offload):
            assert first in (0, len(host))
            host[first:] = self.in_pages(pages[group], len(pages[group]) * PAGE)
        touched = Counter(
            page for c in compactions for g in self.full for page in {*c.pages[g], *c.new_pages[g]}
        )
        for slot, count, from_host, pages, new_pages in compactions:
            assert all(touched[page] == 1 for page in new_pages[group])  # they run at once
            held = host[:count] if from_host else self.in_pages(pages[group], count)
            latest = tuple(self.queries[slot][-self.eviction.window :])
            ranked = sorted(range(count), key=lambda i: hash((held[i], latest)))
            for place, index in enumerate(sorted(ranked[: self.eviction.survivors])):
                self.entries[new_pages[group][place // PAGE], place % PAGE] = held[index]

    def prepare(self, plan):
        for group, slot, pages in plan.page_tables:
            self.table |= {(group, slot, index): page for index, page in enumerate(pages)}
        self.table |= {tuple(entry): page for *entry, page in plan.new_pages}
        for group in self.full:
            self.evict(plan, group)
            for slot, blocks in chores(plan, StaleBlocks):
                for index in blocks:
                    first = self.place(group, slot, index * BLOCK)
                    self.summaries[first] = self.block(group, slot, index)
        self.queries |= {admission.slot: [] for admission in plan.admitted}

    def feed(self, span, position, token, is_over_host, is_sparse_prefill):
        """Returns the token's entry, whether it is exact, and a hash of the text that it saw."""
        seen = []
        for group, window in enumerate(self.windows):
            if window:
                seen.append(self.read(group, span.slot, range(position)[1 - window :]))
            else:
                hosted = tuple(self.host[group][: span.evicted]) if is_over_host else ()
                seen.append(hosted + self.read(group, span.slot, range(position - span.evicted)))
        entry = hash((token, span.kept_blocks, is_sparse_prefill, *seen))
        is_exact = span.read is Read.FULL and all(exact for own in seen for *_, exact in own)
        for group, window in enumerate(self.windows):
            index = position if window else position - span.evicted
            self.entries[self.place(group, span.slot, index)] = (
                hash((entry, group)),
                (token, is_sparse_prefill),
                is_exact,
            )
        return entry, is_exact, hash((token, *(fed for own in seen for _, fed, _ in own)))

    def run(self, plan):
        self.prepare(plan)
        self.states.prepare(plan)
        first_states = [self.states.read(source) for source, _ in plan.states]
        tokens, sampled = iter(plan.tokens), []
        for number, span in enumerate(plan.spans):
            for group in self.full if span.read is Read.SPARSE else ():
                for index in range(span.start // BLOCK):
                    summary = self.summaries[self.place(group, span.slot, index * BLOCK)]
                    assert summary == self.block(group, span.slot, index)
            is_over_host = any(chore.span == number for chore in chores(plan, OverHost))
            state, fed = plan.states and first_states[number], []
            sparse_end = span.start + dict(plan.sparse_prefills).get(number, 0)
            assert sparse_end == span.start or span.start % BLOCK == sparse_end % BLOCK == 0
            for position in range(span.start, span.start + span.length):
                token = next(tokens)
                token = self.last[span.slot] if token == PENDING else token
                entry, is_exact, text = self.feed(
                    span, position, token, is_over_host, position < sparse_end
                )
                self.queries[span.slot].append(entry)
                if plan.states:
                    fed.append((is_exact, token))
                    state = taken_in(state, fed[-1])
                    assert state[0] or not is_exact
                    entry, text = hash((entry, state)), hash((text, state[1]))
                if span.samples and span.start + span.length - position <= span.checks + 1:
                    is_right = is_exact or (span.drafts and entry % self.wrong_every)
                    is_right = is_right and (is_over_host or not span.evicted)
                    sampled.append((text if is_right else entry) % 29)
            if plan.states:
                self.states.write(plan.states[number][1], state)
                if span.checks:
                    self.states.checked[span.slot] = fed
            if span.samples:
                self.last[span.slot] = sampled[-1]
        return sampled


def manager(policy, pages, windows, prefix_caching=True, state_pages=0):
    rewind = policy.most_drafts + 1 if policy.most_drafts else policy.period
    paging = pages, PAGE, list(windows), prefix_caching, rewind
    if state_pages:
        return StateCacheManager(*paging, state_pages, MAX_LEN if type(policy) is Policy else 0)
    return CacheManager(*paging)


def least_pages(policy, rows, windows, entries=None, state_pages=0):
    longest = max(len(prompt) + answer - 1 for prompt, answer in rows)
    return manager(policy, 0, windows, state_pages=state_pages).row_pages(longest, entries)


def held_pages(sequences):
    held = (pages for row in sequences for pages in (*row.pages.values(), *row.states.values()))
    return [page for pages in held for page in pages if page]


def simulate(
    policy,
    rows,
    pages=500,
    limits=None,
    prefix_caching=True,
    stop=STOP,
    wrong_every=4,
    eviction=None,
    windows=(None,),
    state_pages=0,
):
    """Plans a step ahead of its results, as the engine does."""
    cache = manager(policy, pages, windows, prefix_caching, state_pages)
    limits = limits or Limits(64, 1000)
    device, tally = FakeDevice(windows, wrong_every, eviction), Tally(windows, BLOCK, 1 / BLOCK)
    if eviction:
        scheduler = BudgetScheduler(cache, limits, tally, eviction, MAX_LEN)
    else:
        kind = BranchingScheduler if state_pages else Scheduler
        scheduler = kind(copy.copy(policy), cache, limits, tally)
    sequences = [Sequence(list(prompt), len(prompt) + answer, Draw()) for prompt, answer in rows]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.expects_more = False
    live, in_flight, plans = set(sequences), None, []
    for _ in range(5000):
        if not live:
            assert cache.pool.available == pages
            return [sequence.tokens for sequence in sequences], tally, plans
        shared = {page for page, holders in Counter(held_pages(live)).items() if holders > 1}
        step = scheduler.next_step()
        plan = step.plan
        assert len(set(held_pages(live))) + cache.pool.available == pages
        assert len(plan.tokens) <= limits.step_tokens
        assert all(span.length > 0 for span in plan.spans)
        assert plan.spans or not plan.chores
        launched = step, device.run(plan) if plan.spans else []
        shared -= {page for *_, page in plan.new_pages}
        shared -= {page for *_, table in plan.page_tables for page in table}
        for span in plan.spans:
            for group, window in enumerate(windows):
                first = span.start - (0 if window else span.evicted)
                written = {device.place(group, span.slot, first + i)[0] for i in range(span.length)}
                assert not written & shared
        for sequence, row in scheduler.receive(*in_flight) if in_flight else ():
            if sequence in live:
                token = in_flight[1][row]
                sequence.tokens.append(token)
                if token == stop or len(sequence.tokens) == sequence.limit:
                    scheduler.end(sequence)
                    live.remove(sequence)
        in_flight = launched
        plans.append(plan)
    raise AssertionError("some rows never ended")


# Few kinds of prompt, so that they share prefixes.
PROMPTS = st.builds(
    lambda n, tail: [1] * n + tail, st.integers(1, 30), st.lists(st.integers(1, 2), max_size=9)
)
# Of each cache group. A window may end at a page's edge, within a page, or before the next token's.
WINDOWS = st.sampled_from([(None,), (None,), (None, 9), (11, None, 2), (None, None, 17), (6, 6)])
