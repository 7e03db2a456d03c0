"""The scheduler under a budget, against a fake device, and its record of chunks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegen.runtime.config.options import Options
from sparsegen.runtime.modes.evict.ranges import ChunkRanges
from sparsegen.runtime.scheduler.policy import Policy as Dense
from sparsegen.runtime.scheduler.scheduler import Limits
from support.fake_device import MAX_LEN, PROMPTS, WINDOWS, least_pages, simulate


def bounded(rows, *arguments, stop=None, prefix_caching=True, windows=(None,), **changes):
    usual = {"kv_budget": 24, "evict_window": 3, "protected_tokens": 2}
    eviction = Options.resolve("evict", usual | changes).eviction
    options = {"stop": stop, "prefix_caching": prefix_caching, "eviction": eviction}
    return simulate(Dense(), rows, *arguments, windows=windows, **options)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 40)), min_size=1, max_size=8),
    budget=st.sampled_from([16, 21, 32]),
    every=st.sampled_from([1, 8, 10]),
    compress=st.booleans(),
    spare_pages=st.integers(0, 8),
    windows=WINDOWS.filter(lambda windows: None in windows),
    limits=st.builds(
        Limits, st.integers(1, 8), st.sampled_from([1, 7, 100]), st.sampled_from([0, 6])
    ),
    prefix_caching=st.booleans(),
)
def test_every_row_ends_as_it_would_alone_in_a_large_cache(
    rows, budget, every, compress, spare_pages, windows, limits, prefix_caching
):
    own = {"kv_budget": budget, "evict_every": every, "compress_prompts": compress, "stop": 0}
    own["windows"] = windows
    pages = least_pages(Dense(), [([], MAX_LEN)], windows, budget) + spare_pages
    together, tally, _ = bounded(rows, pages, limits, prefix_caching=prefix_caching, **own)
    assert together == [bounded([row], **own)[0][0] for row in rows]
    assert tally.peak_row_tokens <= max(budget, *(0 if compress else len(p) for p, _ in rows))


def test_rows_are_admitted_by_their_budget():
    rows = [([row] * 4, 200) for row in range(1, 9)]
    _, tally, plans = bounded(rows, 6 * 3)
    assert max(len(plan.spans) for plan in plans) == 6
    assert (tally.preemptions, tally.peak_row_tokens) == (0, 24)


def test_a_prompt_returns_its_pages_to_the_rows_behind_it():
    rows = [([row] * 80, 30) for row in range(1, 5)]
    _, tally, plans = bounded(rows, 3 * 3 + 10 + 3)
    assert max(len(plan.spans) for plan in plans) == 4
    assert tally.preemptions == tally.offloaded_prompts == 0


def test_a_preempted_row_replays_its_evictions():
    rows = [([1], 24), ([2], 24), ([3] * 17, 23)]
    together, tally, _ = bounded(rows, 8, evict_every=2)
    alone = [bounded([row], evict_every=2) for row in rows]
    assert tally.preemptions > 0
    assert tally.evictions > sum(own.evictions for _, own, _ in alone) > 0
    assert together == [tokens for (tokens,), *_ in alone]


def test_a_prompt_is_shared_after_its_first_row_has_evicted_from_it():
    rows = [([1] * 64 + [tail], 20) for tail in (2, 3)]
    _, tally, _ = bounded(rows, 20, Limits(1, 100))
    assert tally.cached_prompt_tokens == 56  # all whole pages before the latest queries


def test_nothing_that_follows_an_eviction_is_shared():
    first = ([1] * 10, 60)
    (history,), _, _ = bounded([first])
    both, tally, _ = bounded([first, (history, 1)], 500, Limits(1, 100))
    assert both[1] == simulate(Dense(), [(history, 1)], stop=None)[0][0]
    assert tally.cached_prompt_tokens in (16, 24)  # a page is offered once its tokens are back


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 10)), max_size=12))
def test_ranges_stay_in_order_with_no_gap(rounds):
    ranges, seen = ChunkRanges(), 16
    ranges.register(seen, capacity=16)
    for tokens, survivors in rounds:
        candidates = range(2, ranges.free - 3)
        ranges.compact(candidates, min(survivors, len(candidates)))
        assert ranges.free == 5 + min(survivors, len(candidates))
        ranges.register(tokens, capacity=35)
        seen += tokens
        assert [p for chunk in ranges.chunks for p in chunk.tokens] == list(range(seen))
        assert [s for chunk in ranges.chunks for s in chunk.slots] == list(range(ranges.free))
        assert ranges.chunks[-1].slots.start == seen - tokens - ranges.evicted


def test_a_refused_change_leaves_the_ranges_as_they_were():
    ranges = ChunkRanges()
    ranges.register(20, capacity=20)
    ranges.compact(range(2, 17), survivors=6)
    before = list(ranges.chunks), ranges.free
    for change, cause in [
        (lambda: ranges.register(10, capacity=20), "do not fit"),
        (lambda: ranges.compact(range(2, 8), survivors=7), "cannot survive"),
        (lambda: ranges.compact(range(4, 8), survivors=1), "no one token"),  # heads differ there
    ]:
        with pytest.raises(ValueError, match=cause):
            change()
        assert (ranges.chunks, ranges.free) == before
