"""What every attention kernel must honour: a soft cap, and pages freed behind a window."""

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


@pytest.mark.parametrize("op", COUNTS)
def test_no_page_behind_the_window_is_read(target, op):
    case, window = make_case(target, [200, 120], COUNTS[op], 4, 2, 32, page_size=16), 30
    for slot, keys, count in zip(case.queries.request_slots, case.keys, case.counts, strict=False):
        case.kv.table[slot, : (len(keys) - count + 1 - window) // 16] = 0
    assert torch.isnan(case.kv.v[0]).all()
    actual = case.run(getattr(target.kernels, op), window)
    assert_close(actual, case.expected(window=window))
