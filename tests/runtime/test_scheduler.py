"""The scheduler against a fake device."""

import dataclasses
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegen.runtime.config.options import Options
from sparsegen.runtime.modes.lossless.drafting import Load, StepCosts, best_length
from sparsegen.runtime.modes.lossless.policy import Lossless
from sparsegen.runtime.modes.sparse.policy import Rectified
from sparsegen.runtime.scheduler.branching import BranchingScheduler
from sparsegen.runtime.scheduler.plan import Draw, Read
from sparsegen.runtime.scheduler.policy import Policy as Dense
from sparsegen.runtime.scheduler.scheduler import Limits
from sparsegen.runtime.scheduler.sequence import Sequence
from sparsegen.runtime.scheduler.sparse_prefill import SparsePrefill
from sparsegen.runtime.scheduler.tally import Tally
from support.fake_device import BLOCK, PROMPTS, WINDOWS, least_pages, manager, simulate

THIN = {"block_size": BLOCK, "min_blocks": 0, "local_blocks": 1, "sink_blocks": 0}
STATE_PAGES = st.sampled_from([0, 0, 1, 3])
COSTS = StepCosts(
    weights=4, selection=0, cached_token=1, scored_token=0.05, free_tokens=256, free_queries=16
)


def rectified(**changes):
    return Rectified(Options.resolve("resa", THIN | changes).sparsity)


def lossless(step_tokens=1000, **changes):
    sparsity = Options.resolve("resa", THIN | changes).sparsity
    return Lossless(sparsity, COSTS, sparsity.draft_tokens or min(7, step_tokens - 1))


POLICIES = st.just(Dense()) | st.builds(
    rectified,
    rectify_every=st.sampled_from([0, 1, 5, 8]),
    rectify_newest=st.booleans(),
    sparse_from=st.sampled_from([0, 27]),
)
SLOTS, RIDING = st.integers(1, 8), st.sampled_from([0, 6])
LIMITS = st.builds(Limits, SLOTS, st.sampled_from([1, 7, 100]), RIDING) | st.builds(
    Limits, SLOTS, st.sampled_from([BLOCK, 7, 100]), RIDING, st.just(SparsePrefill(15, BLOCK))
)


@settings(max_examples=250)
@given(
    policy=POLICIES,
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 40)), min_size=1, max_size=8),
    spare_pages=st.integers(0, 8),
    windows=WINDOWS,
    limits=LIMITS,
    prefix_caching=st.booleans(),
    state_pages=STATE_PAGES,
)
def test_every_row_ends_as_it_would_alone(
    policy, rows, spare_pages, windows, limits, prefix_caching, state_pages
):
    model = {"windows": windows, "state_pages": state_pages}
    pages = least_pages(policy, rows, **model) + spare_pages * (1 + state_pages)
    together, _, _ = simulate(policy, rows, pages, limits, prefix_caching, **model)
    ample = dataclasses.replace(limits, step_tokens=1000)
    assert together == [simulate(policy, [row], limits=ample, **model)[0][0] for row in rows]


def test_a_cut_sparse_prefill_ends_the_step_so_its_prefix_is_computed_once():
    limits = Limits(8, 23, sparse_prefill=SparsePrefill(20, BLOCK))
    _, tally, plans = simulate(Dense(), [([1] * 50, 2), ([1] * 58, 2)], limits=limits, stop=None)
    assert [plan.sparse_prefills for plan in plans[:3]] == [[(0, 20)], [(0, 20)], [(0, 4), (1, 12)]]
    assert tally.cached_prompt_tokens == 40  # the first row's next page is partly dense


@settings(max_examples=250)
@given(
    drafts=st.sampled_from([0, 1, 2, 6]),
    sparse_from=st.sampled_from([0, 27]),
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 40)), min_size=1, max_size=8),
    spare_pages=st.integers(0, 8),
    windows=WINDOWS,
    limits=st.builds(Limits, st.integers(1, 8), st.sampled_from([7, 100])),
    state_pages=STATE_PAGES,
)
def test_every_lossless_row_ends_as_a_dense_one(
    drafts, sparse_from, rows, spare_pages, windows, limits, state_pages
):
    policy = lossless(limits.step_tokens, draft_tokens=drafts, sparse_from=sparse_from)
    model = {"windows": windows, "state_pages": state_pages}
    pages = least_pages(policy, rows, **model) + spare_pages * (1 + state_pages)
    assert simulate(policy, rows, pages, limits, **model)[0] == simulate(Dense(), rows, **model)[0]


def test_rows_that_start_apart_check_their_drafts_together():
    rows = [([row] * 30, 100) for row in range(1, 7)]
    policy = lossless(draft_tokens=4)
    _, tally, plans = simulate(policy, rows, limits=Limits(8, 60), stop=None, wrong_every=10**9)
    assert (tally.rounds, tally.accepted_drafts) == (6 * 20, 6 * 79)
    assert sum(any(span.checks for span in plan.spans) for plan in plans) <= 22


def test_drafting_stops_while_drafts_fail_and_is_tried_again():
    def drafts_by_step(wrong_every):
        rows = [([1] * 100, 300)]
        _, _, plans = simulate(lossless(), rows, stop=None, wrong_every=wrong_every)
        return [span.checks for plan in plans for span in plan.spans if span.read is Read.FULL]

    assert set(drafts_by_step(wrong_every=10**9)[1:-1]) == {7}
    failing = drafts_by_step(wrong_every=1)
    first_dense = failing.index(0, 1)
    assert failing[1] > 4 > failing[first_dense - 1]
    assert 0 < sum(map(bool, failing[first_dense:])) < len(failing[first_dense:]) / 2


def test_drafts_pay_only_where_the_cache_outweighs_the_weights():
    def length(context, others=0, acceptance=0.95):
        costs = dataclasses.replace(COSTS, weights=10_000)
        return best_length(costs, Load([context] * 4, 4 * context // 10, others), acceptance, 7)

    assert length(50_000) == 7
    assert 0 < length(50_000, acceptance=0.6) < 4
    assert length(500) == length(50_000, others=10**6) == length(50_000, acceptance=0.1) == 0


def test_a_follow_up_reuses_only_exact_pages():
    policy, first = rectified(rectify_every=0), ([1] * 20, 40)
    (history,), _, _ = simulate(policy, [first], stop=None)
    both, tally, _ = simulate(policy, [first, (history, 5)], limits=Limits(1, 100), stop=None)
    assert both[1] == simulate(policy, [(history, 5)], stop=None)[0][0]
    assert tally.cached_prompt_tokens == 16


@pytest.mark.parametrize("newest", [False, True])
def test_rows_that_start_apart_rectify_together(newest):
    rows = [([row] * 30, 100) for row in range(1, 7)]
    policy = rectified(rectify_every=8, rectify_newest=newest)
    _, tally, plans = simulate(policy, rows, limits=Limits(8, 60), stop=None)
    passes = [[s for s in plan.spans if s.length == 8 and s.samples == newest] for plan in plans]
    assert tally.rectifications == sum(map(len, passes)) == 6 * 12
    assert sum(map(bool, passes)) <= 13


@pytest.mark.parametrize(("newest", "added"), [(False, 2), (True, 0)])
def test_the_row_that_ends_the_job_waits_for_no_tick(newest, added):
    rows = [([row] * 60, 40) for row in range(1, 5)]
    policy = rectified(rectify_every=16, rectify_newest=newest)
    _, _, plans = simulate(policy, rows, limits=Limits(8, 64), stop=None)
    prefill, decoding = 4, 39  # steps
    assert sum(bool(plan.spans) for plan in plans) == prefill + decoding + added


def test_prefill_that_can_wait_rides_on_decode_steps():
    rows = [([2] * 60, 10), ([1] * 4, 50)]
    _, _, plans = simulate(Dense(), rows, limits=Limits(8, 30, riding_tokens=8), stop=None)
    assert plans[0].tokens[:4] == [1] * 4
    assert [len(plan.tokens) for plan in plans[:6]] == [30, 8, 8, 8, 8, 7]


def test_kept_blocks_follow_the_published_rule():
    policy = Rectified(Options.resolve("resa", {}).sparsity)
    assert [policy.kept_blocks(n) for n in (5, 16, 17, 161, 300)] == [5, 16, 16, 17, 30]


@pytest.mark.parametrize(("newest", "sparse_steps"), [(False, 17), (True, 15)])
def test_read_fraction_counts_summaries_and_rectification(newest, sparse_steps):
    policy = rectified(rectify_every=8, rectify_newest=newest, sparse_ratio=0.25)
    _, tally, _ = simulate(policy, [([1] * 800, 18)], stop=None)
    assert tally.sparse_tokens == sparse_steps
    assert abs(tally.read_fraction - (sparse_steps * (0.25 + 1 / BLOCK) + 2) / 17) < 0.01


@pytest.mark.parametrize("policy", [Dense(), rectified(), rectified(rectify_every=0), lossless()])
def test_a_long_row_holds_only_its_window(policy):
    rows, windows = [([1] * 300, 300)], (None, 20, 20)
    pages = least_pages(policy, rows, windows)
    assert pages <= 75 + 2 * 8  # and not 3 * 75
    _, tally, _ = simulate(policy, rows, pages, stop=None, windows=windows)
    assert tally.preemptions == 0


def test_short_rows_and_long_ones_both_fill_the_pool():
    def most_at_once(length):
        rows = [([row] * length, 8) for row in range(1, 40)]
        return simulate(Dense(), rows, 120, stop=None, windows=(None, 9, 9))[1].peak_running_rows

    assert most_at_once(8) >= 19  # two pages in each of three groups
    assert most_at_once(200) == 2  # where one would fit if every group kept all 26


def test_a_hit_is_the_longest_that_every_group_can_serve():
    def hits(pages, windows, *prompts):
        rows = [(prompt, 200) for prompt in prompts]
        limits = Limits(1, 16)
        return simulate(Dense(), rows, pages, limits, stop=None, windows=windows)[1]

    first, *others = ([1] * 80 + [tail] * 100 for tail in (2, 3, 4))
    assert hits(500, (None, 12), first, others[0]).cached_prompt_tokens == 80
    assert hits(500, (12,), first, others[0]).cached_prompt_tokens == 80
    # With little room the first row's windows are reused. The second finds where rows branch.
    assert hits(110, (None, 12, 12), first, others[0]).cached_prompt_tokens == 0
    assert hits(110, (None, 12, 12), first, *others).cached_prompt_tokens == 80
    assert hits(110, (None, 12, 12), first, first).cached_prompt_tokens == 176


def snapshots(plans):
    """Those that a span read."""
    tables = (table for plan in plans for table in plan.state_pages)
    return {tuple(pages) for number, pages in tables if number % 3 == 2}


def test_a_state_is_kept_only_where_waiting_rows_branch():
    """Three documents behind one instruction, each with four questions, and rows with no kin."""
    documents = [[1] * 20 + [document] * 50 for document in (2, 3, 4)]
    rows = [(text + [question] * 9, 4) for text in documents for question in range(5, 9)]
    _, tally, plans = simulate(Dense(), [*rows, ([9] * 70, 4)], stop=None, state_pages=12)
    assert tally.cached_prompt_tokens == 2 * 16 + 9 * 64
    assert len(snapshots(plans)) == 4
    assert plans[0].tokens == [1] * 16 + [9] * 70  # who needs no snapshot does not wait
    assert len(plans) <= 3 + 4


def test_a_later_row_finds_a_long_prompts_end_or_marks_where_it_parts():
    def hits(state_pages, *prompts):
        scheduler_of = partial(BranchingScheduler, Dense(), limits=Limits(1, 999))
        cache, tally = manager(Dense(), 500, [None], state_pages=state_pages), Tally([None])
        for prompt in prompts:  # each is a job of its own
            scheduler = scheduler_of(cache=cache, tally=tally)
            scheduler.add(Sequence(prompt, len(prompt) + 1, Draw()))
            while scheduler.next_step().plan.spans:
                pass
        return tally.cached_prompt_tokens

    first = [1] * 44
    assert hits(5, first, [*first, 2]) == 40
    assert hits(6, first, [*first, 2]) == 0
    assert hits(6, first, [*first, 2], [*first, 3]) == 40


def test_states_and_pages_draw_on_one_pool():
    def most_at_once(policy, length, count=12):
        rows = [([row] * length, 8) for row in range(1, count + 1)]
        return simulate(policy, rows, 130, stop=None, state_pages=10)[1].peak_running_rows

    assert most_at_once(Dense(), 8) == 10
    assert most_at_once(Dense(), 250, count=4) == 3
    # A row takes a second state only if it may come to be read sparsely.
    assert most_at_once(rectified(sparse_from=100), 8) == 10
    assert most_at_once(rectified(sparse_from=0), 8) == 5
