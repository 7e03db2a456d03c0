import pytest
import torch

from support.attention import assert_close, make_case
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends


def decode_case(target, lengths, *shape, **options):
    return make_case(target, lengths, [1] * len(lengths), *shape, **options)


@pytest.mark.parametrize("shape", [(4, 4, 64), (4, 2, 64), (4, 4, 80), (4, 4, 13)])
def test_short_sequences(target, shape):
    case = decode_case(target, [10, 10], *shape, dtype=target.half)
    assert_close(case.run(target.kernels.decode), case.expected(), target.half)


@pytest.mark.parametrize(
    "shape",
    [
        (16, 16, 64, 64),
        (16, 1, 64, 64),
        (64, 1, 13, 13),
        (128, 1, 80, 80),
        (128, 2, 512, 512),
        (20, 1, 576, 512),
        (128, 1, 576, 512),
    ],
)
def test_grouped_heads(target, shape):
    for length in [5, 100, 128, 500] if target == GPU else [5, 100]:
        case = decode_case(target, [length, length], *shape, dtype=target.half)
        assert_close(case.run(target.kernels.decode), case.expected(), target.half)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, "half"])
@pytest.mark.parametrize("window", [None, 100])
def test_ragged_lengths_split_unevenly(target, dtype, window):
    dtype = target.half if dtype == "half" else dtype
    lengths = [1, 64, 700, 65, 101]
    if target == GPU:
        lengths += [40_000, *torch.randint(1, 3000, (90,)).tolist()]
    case = decode_case(target, lengths, 14, 2, 128, dtype=dtype)
    actual = case.run(target.kernels.decode, window, scale=0.13)
    assert_close(actual, case.expected(window=window, scale=0.13), dtype)
    # Programs race to merge their runs; the winner must not show, nor leave anything behind.
    for _ in range(200 if target == GPU else 1):
        assert torch.equal(case.run(target.kernels.decode, window, scale=0.13), actual)


def test_a_dominant_key_just_inside_and_outside_the_window(target):
    def plant(q, keys):
        q[:] = 1
        keys[0][-70] = keys[1][-71] = 5

    case = decode_case(target, [200, 200], 2, 1, 32, edit=plant)
    actual = case.run(target.kernels.decode, 70)
    assert_close(actual, case.expected(window=70))
    assert_close(actual[0, 0], case.values[0][-70, 0])
    assert (actual[1, 0] - case.values[1][-71, 0]).abs().max() > 0.1


def test_other_rows_are_left_alone(target):
    case = decode_case(target, [30, 300, 30], 4, 2, 32)
    case.queries.kv_lens[1] = case.queries.counts[1] = 0
    actual = case.run(target.kernels.decode)
    assert actual[1].isnan().all()
    assert_close(actual[::2], case.expected()[::2])
