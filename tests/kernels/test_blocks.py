import pytest
import torch

from sparsegen.kernels.layout import Queries
from support.attention import assert_close, attention, make_case
from support.fp8 import layered, with_fp8_cache
from support.targets import GPU, on_both_backends


def summarized(target, case, block):
    """Summaries of every block but each sequence's last; NaN elsewhere."""
    pages, kv_heads, page_size, dim = case.kv.k.shape
    bounds = case.q.new_full((1, pages, kv_heads, page_size // block, 2 * dim), torch.nan)
    wanted = [
        (request_slot, index)
        for request_slot, keys in zip(case.queries.request_slots.tolist(), case.keys, strict=False)
        for index in range((len(keys) - 1) // block)
    ]
    request_slots, blocks = (target.ints(column) for column in zip(*wanted, strict=True))
    kv = case.kv
    target.kernels.summarize_blocks(
        kv.k[None], bounds, kv.table, request_slots, blocks, layered(kv.k_scales)
    )
    return bounds[0]


def published_scores(q, keys, block):
    """[Hkv, blocks], by the formula of the paper."""
    whole = keys[: (len(keys) - 1) // block * block].float().unflatten(0, (-1, block))
    mean = q.float().unflatten(0, (keys.shape[1], -1)).mean(1)
    return torch.maximum(mean * whole.amax(1), mean * whole.amin(1)).sum(-1).T


def best_blocks(scores, count, kept, sink, local):
    forced = {*range(min(sink, count)), *range(max(0, count - local), count)}
    others = sorted(set(range(count)) - forced, key=lambda block: (-scores[block], block))
    return sorted([*forced, *others[: kept - len(forced)]])


def check_sparse_step(target, case, block, kept, sinks=None):
    kernels, dtype = target.kernels, case.q.dtype
    scores = kernels.score_blocks(case.q, case.kv, summarized(target, case, block), case.queries)
    selection = kernels.top_blocks(
        scores, case.kv, case.queries, target.ints([*kept, 0]), block, 1, 2
    )
    actual = case.run(kernels.sparse_decode, selection, sinks=sinks)
    for row, (keys, values) in enumerate(zip(case.keys, case.values, strict=True)):
        expected = published_scores(case.q[row], keys, block)
        count = expected.shape[1] + 1
        torch.testing.assert_close(scores[row, :, : count - 1], expected, atol=1e-4, rtol=1e-4)
        for head, group in enumerate(case.q[row].chunk(keys.shape[1])):
            chosen = best_blocks(scores[row, head].tolist(), count, kept[row], 1, 2)
            owners = torch.arange(len(keys), device=target.device) // block
            visible = torch.isin(owners, target.ints(chosen))[None]
            own = None if sinks is None else sinks.chunk(keys.shape[1])[head]
            entries = keys[:, [head]], values[:, [head]]
            read = attention(group[None], *entries, visible, case.scale, sinks=own)
            assert_close(actual[row].chunk(keys.shape[1])[head], read[0], dtype)


@on_both_backends
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block", "page_size", "dtype"),
    [(14, 2, 128, 16, 64, "half"), (2, 2, 13, 4, 16, torch.float32), (3, 1, 80, 64, 64, "half")],
)
def test_a_sparse_step_reads_the_best_blocks(target, heads, kv_heads, dim, block, page_size, dtype):
    dtype = target.half if dtype == "half" else dtype
    lengths = [3, 6 * block, 6 * block + 1, (1500 if target == GPU else 12) * block + 3]
    case = make_case(
        target, lengths, [1] * 4, heads, kv_heads, dim, dtype=dtype, page_size=page_size
    )
    check_sparse_step(target, case, block, kept=[1, 6, 3, 150 if target == GPU else 7])


@on_both_backends
@pytest.mark.parametrize("shape", [(14, 2, 128), (20, 1, 576, 512), (4, 1, 40, 32)])
def test_a_sparse_step_over_fp8_and_latent_caches(target, shape):
    case = with_fp8_cache(make_case(target, [3, 200], [1, 1], *shape, page_size=64))
    check_sparse_step(target, case, 16, kept=[1, 6], sinks=case.sinks())


@on_both_backends
@pytest.mark.parametrize("shape", [(8, 1, 512), (16, 2, 64)])
def test_a_sparse_step_with_sinks(target, shape):
    case = make_case(target, [300], [1], *shape, dtype=target.half, page_size=64)
    check_sparse_step(target, case, 16, kept=[18], sinks=case.sinks())


@on_both_backends
@pytest.mark.parametrize("levels", [1, 3, 2**20])
def test_top_blocks_break_ties_by_position(target, levels):
    counts, kept = [1, 5, 512, 513, 3000, 20_000], [1, 3, 512, 52, 300, 2000]
    case = make_case(target, counts, [1] * 6, 1, 1, 16, page_size=4)
    scores = (torch.randint(levels, (7, 1, case.kv.table.shape[1] * 4)) - levels // 2) * 1.7
    selection = target.kernels.top_blocks(
        scores.to(target.device), case.kv, case.queries, target.ints([*kept, 0]), 1, 2, 1
    )
    for row, count in enumerate(counts):
        pages = case.kv.table[case.queries.request_slots[row]].tolist()
        chosen = best_blocks(scores[row, 0].tolist(), count, kept[row], 2, 1)
        expected = [pages[block // 4] * 4 + block % 4 for block in chosen]
        assert selection.blocks[row, 0, : kept[row]].tolist() == expected


@on_both_backends
@pytest.mark.parametrize("kept", [3, 700, 2900, 5000])
@pytest.mark.parametrize("levels", [2, 2**20])
def test_the_programs_that_share_one_long_row_list_it_as_one_would(target, levels, kept):
    case = make_case(target, [5000], [1], 1, 1, 16, page_size=4)
    queries = Queries(*(target.ints([value]) for value in (0, 1, 1, 5000)), longest=1)
    scores = torch.randint(levels, (1, 1, case.kv.table.shape[1] * 4)).float()
    selection = target.kernels.top_blocks(
        scores.to(target.device), case.kv, queries, target.ints([kept]), 1, 2, 1
    )
    pages, chosen = case.kv.table[1].tolist(), best_blocks(scores[0, 0].tolist(), 5000, kept, 2, 1)
    expected = [pages[block // 4] * 4 + block % 4 for block in chosen]
    assert selection.blocks[0, 0, :kept].tolist() == expected


@pytest.mark.gpu
def test_every_kernel_reaches_past_32_bit_offsets():
    """2.2M tokens of 8 heads of 128 are more than 2^31 elements."""
    kernels, outputs = GPU.kernels, []
    for first_page in (0, 2_200_000 // 64):
        torch.manual_seed(0)
        case = make_case(GPU, [900], [1], 16, 8, 128, dtype=GPU.half, first_page=first_page)
        assert (case.kv.k.numel() > 2**31) == (first_page > 0)
        check_sparse_step(GPU, case, 16, kept=[20])
        slot = case.kv.table[case.queries.request_slots[0], :1] * 64
        kernels.rotate_and_cache(GPU.randn(1, 32, 128, dtype=GPU.half), case.kv, slot, None, None)
        ops = (kernels.decode, kernels.extend, kernels.short_pass)
        outputs.append(torch.stack([case.run(op) for op in ops]))
        assert not torch.equal(case.kv.k[slot // 64, :, 0][0], case.keys[0][0])
        del case
    assert torch.equal(*outputs)
