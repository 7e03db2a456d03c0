import pytest
import torch

from sparsegen.kernels import layout
from sparsegen.kernels.layout import KeyCodes
from support.attention import make_case
from support.codes import decoded, quantized
from support.fp8 import layered, with_fp8_cache
from support.sparse_oracle import bucket_scores, buckets_of
from support.targets import GPU, INTERPRETER, on_both_backends


def encoded(target, case, bits, stretch, block):
    """The copy of every block but each sequence's last; rubbish elsewhere."""
    pages, kv_heads, page_size, dim = case.kv.k.shape
    words = case.q.new_full((1, pages, kv_heads, page_size * bits // 16, dim), -1).short()
    bins = case.q.new_full((1, pages, kv_heads, page_size // stretch, 2 * dim), torch.nan).half()
    ends = [(len(keys) - 1) // block * block for keys in case.keys]
    wanted = [
        (request_slot, index, end)
        for request_slot, end in zip(case.queries.request_slots.tolist(), ends, strict=False)
        for index in range(-(-end // stretch))
    ]
    columns = (target.ints(column) for column in zip(*wanted, strict=True))
    copy = KeyCodes(words, bins, bits, stretch)
    target.kernels.encode_keys(
        case.kv.k[None], copy, case.kv.table, *columns, layered(case.kv.k_scales)
    )
    return KeyCodes(words[0], bins[0], bits, stretch)


def copied_keys(case, copy, row, block):
    """[Hkv, L, D], up to the row's last block."""
    pages = case.kv.table[case.queries.request_slots[row]]
    words, bins = (
        tensor[pages].transpose(0, 1).flatten(1, 2) for tensor in (copy.words, copy.bins)
    )
    return decoded(words, bins, copy.bits)[:, : (len(case.keys[row]) - 1) // block * block]


def check_scores(target, case, bits, stretch, block, sink=1, local=2, scale=None, sinks=None):
    scale = scale or case.scale
    copy = encoded(target, case, bits, stretch, block)
    scores = target.kernels.score_codes(
        case.q, case.kv, copy, case.queries, scale, block, sink, local, sinks
    )
    for row, true_keys in enumerate(case.keys):
        keys, scored = (
            true_keys.float().transpose(0, 1).clone(),
            -(-len(true_keys) // block) - local,
        )
        if scored <= sink:
            continue
        middle = slice(sink * block, scored * block)
        keys[:, middle] = copied_keys(case, copy, row, block)[:, middle]
        group = case.q[row].float().unflatten(0, (len(keys), -1))
        logits = group @ keys.mT * scale
        totals = logits.logsumexp(-1)
        totals = totals if sinks is None else totals.logaddexp(sinks.view_as(totals))
        weights = (logits - totals[..., None]).exp().sum(1)
        expected = weights[:, middle].unflatten(1, (-1, block)).sum(-1)
        torch.testing.assert_close(scores[row, :, sink:scored], expected, atol=1e-7, rtol=0.02)


@on_both_backends
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_key_is_stored_as_the_centre_of_its_bin(target, bits):
    def flat_channel(q, keys):
        keys[1][:, :, 3] = 7.0

    case = make_case(target, [5, 41, 100], [1] * 3, 2, 2, 24, page_size=64, edit=flat_channel)
    copy = encoded(target, case, bits, stretch=32, block=4)
    for row, keys in enumerate(case.keys):
        actual = copied_keys(case, copy, row, block=4)
        expected = quantized(keys.transpose(0, 1)[:, : actual.shape[1]], bits, 32)
        torch.testing.assert_close(actual, expected, atol=4e-3, rtol=0)


@on_both_backends
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "bits", "stretch", "block", "sink", "local"),
    [
        (14, 2, 128, "half", 2, 64, 16, 1, 2),
        (12, 1, 64, "half", 4, 64, 16, 0, 1),
        (2, 2, 13, torch.float32, 1, 16, 4, 5, 3),
        (20, 1, 576, "half", 2, 64, 16, 1, 2),
        # In these, a block's tokens lie in threads that are not evenly spaced.
        (3, 1, 16, "half", 4, 16, 8, 1, 1),
        (3, 1, 16, "half", 2, 32, 16, 1, 1),
        (3, 1, 16, "half", 1, 64, 32, 1, 1),
        (3, 1, 80, "half", 2, 256, 256, 1, 1),
    ],
)
def test_scores_are_the_attention_that_the_copy_predicts(
    target, heads, kv_heads, dim, dtype, bits, stretch, block, sink, local
):
    lengths = [3, 9 * block, 9 * block + 1, (1500 if target == GPU else 14) * block + 3]
    if target == INTERPRETER and dim > 128:  # slow, and the narrower heads try every length
        lengths = [9 * block + 1]
    dtype = target.half if dtype == "half" else dtype
    case = make_case(
        target,
        lengths,
        [1] * len(lengths),
        heads,
        kv_heads,
        dim,
        dtype=dtype,
        page_size=max(64, stretch),
    )
    check_scores(target, case, bits, stretch, block, sink, local)


@on_both_backends
def test_queries_and_keys_whose_products_overflow_float16(target):
    def swell(q, keys):
        q *= 3e4
        keys[0] *= 100

    case = make_case(target, [300], [1], 4, 1, 32, page_size=64, edit=swell)
    check_scores(target, case, 4, 64, 16, scale=1e-7)


@on_both_backends
@pytest.mark.parametrize("shape", [(14, 2, 128), (16, 1, 576, 512), (8, 1, 256)])
def test_the_copy_of_an_fp8_cache(target, shape):
    case = with_fp8_cache(make_case(target, [200], [1], *shape, dtype=target.half, page_size=64))
    check_scores(target, case, 2, 64, 16, sinks=case.sinks())
    actual = copied_keys(case, encoded(target, case, 4, 64, 16), 0, 16)
    assert (actual - case.keys[0][:192].transpose(0, 1)).abs().max() < 0.3  # half a bin


@on_both_backends
def test_logits_in_the_thousands_keep_their_differences(target):
    def bias(q, keys):
        q[..., 0], keys[0][..., 0] = 40, 512

    case = make_case(target, [300], [1], 4, 1, 32, page_size=64, edit=bias)
    check_scores(target, case, 2, 64, 4)
    check_buckets(target, case, kept=[20])


def choose_in_buckets(target, case, copy, kept, sink=2, local=3, block=4, rows=slice(None)):
    queries, kept = case.queries[rows], target.ints([*kept, 0])[rows]
    inputs = case.q, case.kv, copy, queries, kept
    return target.kernels.top_of_buckets(*inputs, case.scale, block, sink, local).blocks


def check_buckets(target, case, kept, sink=2, local=3, block=4, bits=2, stretch=64):
    copy, page = encoded(target, case, bits, stretch, block), case.kv.page_size
    selection = choose_in_buckets(target, case, copy, kept, sink, local, block)
    for row, keys in enumerate(case.keys):
        blocks = range(-(-len(keys) // block))
        pages = case.kv.table[case.queries.request_slots[row]].tolist()
        at = {(pages[b * block // page] * page + b * block % page) // block: b for b in blocks}
        forced = {*blocks[:sink], *blocks[-local:]}
        others, room = [b for b in blocks if b not in forced], kept[row] - len(forced)
        group = case.q[row].float().unflatten(0, (keys.shape[1], -1)) * case.scale
        for head, logits in enumerate((group @ copied_keys(case, copy, row, block).mT).cpu()):
            listed = [at[place] for place in selection[row, head, : kept[row]].tolist()]
            chosen = set(listed)
            assert (len(chosen), listed[-1]) == (kept[row], blocks[-1]) and forced <= chosen
            if not others:
                continue
            for bucket, quota in buckets_of(others, room, layout.BUCKET_BLOCKS, stretch // block):
                own = bucket_scores(logits, bucket, block)
                taken, left = ([own[b] for b in bucket if (b in chosen) == x] for x in (1, 0))
                assert len(taken) == quota
                assert min(taken, default=9) >= max(left, default=-99) - 0.02


@on_both_backends
@pytest.mark.parametrize("shape", [(14, 2, 32), (20, 1, 16)])
def test_each_bucket_gives_its_best_blocks(target, shape, monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BLOCKS", 32)
    case = make_case(target, [3, 23, 140, 141, 410, 410], [1] * 6, *shape, page_size=64)
    check_buckets(target, case, kept=[1, 5, 20, 36, 7, 60])


@on_both_backends
@pytest.mark.parametrize(
    "method",
    [
        {"sink": 35, "local": 1},  # which takes whole stretches
        {"sink": 0, "block": 8, "bits": 4, "stretch": 16},
        {"block": 8, "bits": 1, "stretch": 256},
    ],
)
def test_buckets_with_other_settings(target, method, monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BLOCKS", 32)
    case = make_case(target, [390], [1], 3, 1, 13, page_size=256)
    check_buckets(target, case, [45], **method)


@on_both_backends
def test_a_rows_blocks_do_not_depend_on_how_many_programs_weigh_them(target):
    rows = 1100 if target == GPU else 13  # too many to share a bucket among programs
    case = make_case(target, [700] + [9] * rows, [1] * (1 + rows), 4, 2, 16, page_size=64)
    copy, kept = encoded(target, case, 2, 64, 4), [30] + [3] * rows
    among_many, alone, again = (
        choose_in_buckets(target, case, copy, kept, rows=slice(count))[0, :, :30]
        for count in (None, 1, 1)
    )
    assert torch.equal(among_many, alone) and torch.equal(alone, again)


@on_both_backends
def test_equal_scores_fill_the_budget_exactly(target):
    case = make_case(target, [200], [1], 2, 1, 16, page_size=64, edit=lambda q, _: q.zero_())
    check_buckets(target, case, kept=[20], sink=0, local=10)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(28, 4, 128), (16, 8, 256), (16, 1, 576, 512)])
def test_the_buckets_of_long_rows(shape):
    case = make_case(GPU, [200_001, 5000], [1, 1], *shape, dtype=GPU.half, page_size=64)
    check_buckets(GPU, case, kept=[48_000, 176])


@pytest.mark.gpu
def test_the_copy_reaches_past_32_bit_offsets():
    case = make_case(GPU, [900], [1], 16, 8, 128, dtype=GPU.half, first_page=2_200_000 // 64)
    check_scores(GPU, case, 2, 64, 16)
    check_buckets(GPU, case, kept=[40])
