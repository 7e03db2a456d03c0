import itertools

import pytest
import torch

from sparsegen.kernels.layout import Mask
from support.attention import assert_close, attention, make_case, visibility
from support.fp8 import with_fp8_cache
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends
HEAD_SIZES = [128, 96, 80, 13]


def ragged_case(target, heads, kv_heads, dim):
    """Nearly uniform attention over long, ragged sequences; short ones on the CPU."""
    batch, longest = (19, 6164) if target == GPU else (2, 70 if heads < 64 else 12)
    prefixes, counts = torch.randint(1, longest + 1, (2, batch))
    lengths = (prefixes + counts + (0 if target == GPU else 120)).tolist()
    return make_case(
        target, lengths, counts.tolist(), heads, kv_heads, dim, dtype=target.half, mean=0.1, std=0.2
    )


def flat_mask(masks):
    starts = torch.tensor([0, *itertools.accumulate(mask.numel() for mask in masks)])
    return Mask(torch.cat([mask.flatten() for mask in masks]), starts.to(masks[0].device))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dim", HEAD_SIZES)
def test_ragged_batch(target, dim, masked):
    case = ragged_case(target, 12, 4, dim)
    shapes = zip(case.counts, map(len, case.keys), strict=True)
    mask = flat_mask([visibility(*shape, target.device) for shape in shapes]) if masked else None
    actual = case.run(target.kernels.extend, mask=mask)
    torch.testing.assert_close(actual, case.expected(), rtol=1e-2, atol=1e-8)


@pytest.mark.parametrize("window", [None, 128])
def test_ragged_batch_with_a_window(target, window):
    case = ragged_case(target, 64, 8, 128)
    actual = case.run(target.kernels.extend, window=window)
    torch.testing.assert_close(actual, case.expected(window=window), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dim", HEAD_SIZES)
def test_prefill_without_a_cache(target, dim, causal):
    q, k, v = target.randn(3, 20, 4, dim)
    out = torch.full_like(q, torch.nan)
    starts, lengths = target.ints([0, 8]), target.ints([8, 12])
    sinks = target.randn(4) if dim == 80 else None
    target.kernels.prefill(q, k, v, starts, lengths, 12, out, dim**-0.5, causal, sinks)
    for rows in (slice(0, 8), slice(8, 20)):
        visible = visibility(len(q[rows]), len(q[rows]), target.device, causal)
        expected = attention(q[rows], k[rows], v[rows], visible, dim**-0.5, sinks=sinks)
        assert_close(out[rows], expected)


@pytest.mark.parametrize("op", ["extend", "short_pass"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim", "dtype"),
    [
        (7, 1, 128, 128, "half"),
        (4, 2, 64, 64, torch.float16),
        (2, 2, 32, 32, torch.float32),
        (2, 1, 512, 512, "half"),
        (3, 1, 576, 512, "half"),
    ],
)
def test_sharp_attention_at_the_edges(target, op, heads, kv_heads, dim, value_dim, dtype):
    """No prefix, one token, whole tiles and a long prefix, at an unusual scale."""
    dtype = target.half if dtype == "half" else dtype
    lengths, counts = [33, 1, 64, 5000 if target == GPU else 200], [33, 1, 1, 32]
    case = make_case(target, lengths, counts, heads, kv_heads, dim, value_dim, dtype=dtype)
    scale = 1.3 * case.scale
    actual = case.run(getattr(target.kernels, op), scale=scale)
    assert_close(actual, case.expected(scale=scale), dtype)


@pytest.mark.parametrize("op", ["extend", "short_pass"])
@pytest.mark.parametrize(("dim", "window"), [(64, None), (256, 200)])
def test_whole_pages_fetched_in_bulk(target, op, dim, window, hopper_tiles):
    case = make_case(target, [300, 70], [40, 70], 2, 1, dim, dtype=target.half, page_size=64)
    actual = case.run(getattr(target.kernels, op), window)
    assert_close(actual, case.expected(window=window), target.half)


@pytest.mark.parametrize("window", [None, 256])
@pytest.mark.parametrize("lead", [-200, 60, 80, 200])
@pytest.mark.parametrize("dtype", [torch.float32, "half"])
@pytest.mark.parametrize("op", ["extend", "short_pass"])
def test_a_far_key_that_towers_over_the_near_ones(target, op, dtype, lead, window):
    """By `lead` nats: 60 fits beside a held peak, 80 is past the limit, and 200 overflows."""

    def plant(q, keys):
        q[..., 0] = 8
        keys[0][70, :, 0] = lead

    dtype = target.half if dtype == "half" else dtype
    case = make_case(target, [300], [108], 2, 1, 64, dtype=dtype, edit=plant)
    assert_close(case.run(getattr(target.kernels, op), window), case.expected(window=window), dtype)


def test_non_causal(target):
    case = make_case(target, [150, 9], [40, 9], 4, 2, 32)
    assert_close(case.run(target.kernels.extend, causal=False), case.expected(causal=False))


@pytest.mark.parametrize("op", ["extend", "short_pass"])
@pytest.mark.parametrize("window", [1, 70, 150])
def test_a_dominant_key_leaves_the_window_on_time(target, op, window):
    def plant(q, keys):
        q[:] = 1
        keys[0][190 - window] = 5  # the last that query 189 sees

    case = make_case(target, [200], [20], 2, 1, 32, edit=plant)
    actual = case.run(getattr(target.kernels, op), window=window)
    assert_close(actual, case.expected(window=window))
    assert_close(actual[9, 0], case.values[0][190 - window, 0])
    assert (actual[10] - actual[9]).abs().max() > 0.1


def test_tree_mask_hidden_prefix_and_a_blind_row(target):
    case = make_case(target, [90, 7], [7, 7], 4, 2, 32)
    tree = torch.eye(7, dtype=torch.bool)
    for node in range(1, 7):
        tree[node] |= tree[(node - 1) // 2]
    masks = [torch.cat([torch.rand(7, 83) < 0.5, tree], 1), tree.clone()]
    masks[0][3] = False
    masks = [mask.to(target.device) for mask in masks]
    actual = case.run(target.kernels.extend, causal=False, mask=flat_mask(masks))
    assert_close(actual, case.expected(masks, causal=False))
    assert not actual[3].any()


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("shape", [(5, 5, 256), (4, 2, 192), (20, 1, 576, 512)])
def test_the_wide_heads_of_latent_attention(target, shape, window, hopper_tiles):
    lengths, counts = ([900, 3000], [900, 40]) if target == GPU else ([3, 140], [3, 2])
    case = make_case(target, lengths, counts, *shape, dtype=target.half)
    for operation in (target.kernels.extend, target.kernels.short_pass):
        assert_close(case.run(operation, window), case.expected(window=window), target.half)


@pytest.mark.parametrize(
    ("shape", "window", "is_fp8"),
    [((16, 2, 512), None, False), ((16, 2, 512), None, True), ((16, 8, 256), 70, True)],
)
def test_wide_heads_with_values_of_their_own(target, shape, window, is_fp8, hopper_tiles):
    heads, kv_heads, dim = shape
    shape = shape if target == GPU else (heads // kv_heads, 1, dim)
    lengths, counts = ([900, 3000], [900, 40]) if target == GPU else ([100], [9])
    for op, own in (("extend", counts), ("decode", [1] * len(counts))):
        case = make_case(target, lengths, own, *shape, dtype=target.half, page_size=64)
        case = with_fp8_cache(case) if is_fp8 else case
        actual = case.run(getattr(target.kernels, op), window)
        assert_close(actual, case.expected(window=window), target.half)
