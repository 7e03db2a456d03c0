"""The scheduler against a fake device."""

import dataclasses
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from sparsegen.runtime.config.options import Options
from sparsegen.runtime.modes.lossless.drafting import Load, StepCosts, best_length
from sparsegen.runtime.scheduler.plan import Read
from sparsegen.runtime.scheduler.policies import Dense, Lossless, Rectified
from sparsegen.runtime.scheduler.scheduler import Limits
from support.fake_device import BLOCK, PAGE, PROMPTS, simulate

THIN = {"block_size": BLOCK, "min_blocks": 0, "local_blocks": 1, "sink_blocks": 0}
COSTS = StepCosts(
    weights=4, selection=0, cached_token=1, scored_token=0.05, free_tokens=256, free_queries=16
)


def rectified(**changes):
    return Rectified(Options.resolve("resa", THIN | changes).sparsity)


def lossless(step_tokens=1000, **changes):
    return Lossless(Options.resolve("resa", THIN | changes).sparsity, COSTS, step_tokens)


POLICIES = st.just(Dense()) | st.builds(
    rectified, rectify_every=st.sampled_from([0, 1, 5, 8]), sparse_from=st.sampled_from([0, 27])
)


@settings(max_examples=250)
@given(
    policy=POLICIES,
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 40)), min_size=1, max_size=8),
    spare_pages=st.integers(0, 8),
    limits=st.builds(
        Limits, st.integers(1, 8), st.sampled_from([1, 7, 100]), st.sampled_from([0, 6])
    ),
    prefix_caching=st.booleans(),
)
def test_every_row_ends_as_it_would_alone(policy, rows, spare_pages, limits, prefix_caching):
    pages = -(-max(len(prompt) + answer - 1 for prompt, answer in rows) // PAGE) + spare_pages
    together, _, _ = simulate(policy, rows, pages, limits, prefix_caching)
    assert together == [simulate(policy, [row])[0][0] for row in rows]


@settings(max_examples=250)
@given(
    drafts=st.sampled_from([0, 1, 2, 6]),
    sparse_from=st.sampled_from([0, 27]),
    rows=st.lists(st.tuples(PROMPTS, st.integers(1, 40)), min_size=1, max_size=8),
    spare_pages=st.integers(0, 8),
    limits=st.builds(Limits, st.integers(1, 8), st.sampled_from([7, 100])),
)
def test_every_lossless_row_ends_as_a_dense_one(drafts, sparse_from, rows, spare_pages, limits):
    policy = lossless(limits.step_tokens, draft_tokens=drafts, sparse_from=sparse_from)
    pages = -(-max(len(prompt) + answer - 1 for prompt, answer in rows) // PAGE) + spare_pages
    assert simulate(policy, rows, pages, limits)[0] == simulate(Dense(), rows)[0]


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


def test_rows_that_start_apart_rectify_together():
    rows = [([row] * 30, 100) for row in range(1, 7)]
    _, tally, plans = simulate(rectified(rectify_every=8), rows, limits=Limits(8, 60), stop=None)
    passes = [[s for s in plan.spans if s.length == 8 and not s.samples] for plan in plans]
    assert tally.rectifications == 6 * 12
    assert sum(map(bool, passes)) <= 13


def test_prefill_that_can_wait_rides_on_decode_steps():
    rows = [([2] * 60, 10), ([1] * 4, 50)]
    _, _, plans = simulate(Dense(), rows, limits=Limits(8, 30, riding_tokens=8), stop=None)
    assert plans[0].tokens[:4] == [1] * 4
    assert [len(plan.tokens) for plan in plans[:6]] == [30, 8, 8, 8, 8, 7]


def test_kept_blocks_follow_the_published_rule():
    policy = Rectified(Options.resolve("resa", {}).sparsity)
    assert [policy.kept_blocks(n) for n in (5, 16, 17, 161, 300)] == [5, 16, 16, 17, 30]


def test_read_fraction_counts_summaries_and_rectification():
    _, tally, _ = simulate(
        rectified(rectify_every=8, sparse_ratio=0.25), [([1] * 800, 18)], stop=None
    )
    assert abs(tally.read_fraction - (0.25 + 1 / BLOCK + 2 / 17)) < 0.01


def test_planning_imports_no_torch():
    code = "import sys, sparsegen.runtime.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
