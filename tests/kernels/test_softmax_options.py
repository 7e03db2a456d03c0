"""What every attention kernel must honour: a soft cap, sinks, and pages freed behind a window."""

import math

import pytest
import torch

from support.attention import assert_close, make_case
from support.fp8 import with_fp8_cache
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends
COUNTS = {"decode": [1, 1], "extend": [40, 3], "short_pass": [8, 3]}


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("op", COUNTS)
def test_a_soft_cap(target, op, is_fp8, hopper_tiles):
    for dim in (128, 256) if target == GPU else (64,):
        case = make_case(target, [200, 9], COUNTS[op], 4, 2, dim, dtype=target.half, page_size=64)
        case = with_fp8_cache(case) if is_fp8 else case
        expected = case.expected(scale=0.3, cap=2.0)
        assert_close(
            case.run(getattr(target.kernels, op), scale=0.3, cap=2.0), expected, target.half
        )
        assert (expected - case.expected(scale=0.3)).abs().max() > 0.5


@pytest.mark.parametrize(
    ("window", "cap", "is_fp8"), [(None, None, False), (128, None, False), (None, 2.0, True)]
)
@pytest.mark.parametrize("op", COUNTS)
def test_a_sink_counts_once_in_a_split_row_and_a_whole_one(
    target, op, window, cap, is_fp8, hopper_tiles
):
    shape = (64, 8, 64) if target == GPU else (4, 2, 32)
    case = make_case(
        target, [300, 9], COUNTS[op], *shape, dtype=target.half, page_size=64, mean=0.5
    )
    case = with_fp8_cache(case) if is_fp8 else case
    options, sinks = {"window": window, "cap": cap}, case.sinks()
    expected = case.expected(sinks=sinks, **options)
    assert_close(
        case.run(getattr(target.kernels, op), sinks=sinks, **options), expected, target.half
    )
    twice = case.expected(sinks=sinks + math.log(2), **options)
    assert (expected - twice)[0].abs().max() > 0.06


@pytest.mark.parametrize("op", COUNTS)
def test_sinks_far_from_every_logit(target, op):
    case = make_case(target, [150, 9], COUNTS[op], 4, 1, 32)
    sinks = torch.tensor([-torch.inf, -300, 0, 300], device=target.device)
    assert_close(case.run(getattr(target.kernels, op), sinks=sinks), case.expected(sinks=sinks))


@pytest.mark.parametrize("op", COUNTS)
def test_no_page_behind_the_window_is_read(target, op):
    case, window = make_case(target, [200, 120], COUNTS[op], 4, 2, 32, page_size=16), 30
    for slot, keys, count in zip(case.queries.request_slots, case.keys, case.counts, strict=False):
        case.kv.table[slot, : (len(keys) - count + 1 - window) // 16] = 0
    assert torch.isnan(case.kv.v[0]).all()
    actual = case.run(getattr(target.kernels, op), window)
    assert_close(actual, case.expected(window=window))
