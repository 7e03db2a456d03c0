"""Shared-prefix attention: the runs that are found, and the kernels that read them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.kernels.layout import PrefixWork, Tiling
from sparsegen.runtime.worker.attention.prefix_runs import find_runs, list_work
from support.attention import assert_close, make_case
from support.fp8 import with_fp8_cache
from support.targets import GPU, on_both_backends


@given(
    paths=st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(1, 5)), max_size=6), min_size=1
    ),
    counts=st.integers(1, 3),
    least=st.integers(1, 3),
    tiling=st.builds(Tiling, st.sampled_from([4, 16]), st.sampled_from([1, 7])),
)
def test_each_token_and_head_reads_each_covered_page_once(paths, counts, least, tiling):
    """A path's steps are (branch, pages). A page is named by the branches that lead to it."""
    names, table, group = {}, np.zeros((len(paths) + 1, 31), np.int32), 3
    for slot, path in enumerate(paths, 1):
        text = [branch for branch, pages in path for _ in range(pages)]
        ids = [names.setdefault(tuple(text[: n + 1]), len(names) + 1) for n in range(len(text))]
        table[slot, : len(ids)] = ids
    slots, limits = np.arange(1, len(table)), (table[1:] > 0).sum(1)
    runs = find_runs(table, slots, limits, least)
    firsts = table[1:, least - 1]
    assert (runs is not None) == (len(set(firsts[firsts > 0])) < (firsts > 0).sum())
    if runs is None:
        return
    tokens, counts = counts * len(slots), np.full(len(slots), counts)
    work = list_work(
        runs, counts.cumsum() - counts, counts, tokens, group, 16, tiling, 4 * tokens + 9
    )
    read, parts = {}, {}
    for first, stop, slot, begin, end, split in work.items.tolist():
        assert begin < end and 0 < stop - first <= tiling.pairs
        for member, head in (divmod(pair, group) for pair in range(first, stop)):
            row = work.member_rows[member]
            read.setdefault((row, head), []).extend(table[slot, begin // 16 : end // 16])
            parts.setdefault((row, head), []).append(work.member_parts[member] + split)
    stops = work.part_counts.cumsum()
    assert stops[-1] <= 4 * tokens + 9
    for row, span in enumerate(np.arange(len(slots)).repeat(counts)):
        for key in ((row, head) for head in range(group)):
            assert sorted(read.get(key, [])) == sorted(table[span + 1, : runs.covered[span]])
            assert sorted(parts.get(key, [])) == [
                *range(stops[row] - work.part_counts[row], stops[row])
            ]


@on_both_backends
@pytest.mark.parametrize(
    ("shape", "op", "is_fp8", "cap"),
    [
        ((14, 2, 128), "decode", False, None),
        ((4, 2, 64), "short_pass", False, 3.0),
        ((8, 1, 64), "decode", False, None),
        ((14, 2, 128), "decode", True, None),
        ((16, 1, 576, 512), "decode", False, None),
        ((16, 1, 576, 512), "decode", True, None),
        ((4, 2, 256), "decode", False, None),
        ((8, 1, 512), "decode", False, None),
    ],
)
def test_two_levels_equal_dense_attention(target, shape, op, is_fp8, cap, hopper_tiles):
    """A system prompt for all but the last row, and then one of two documents."""
    rows, system, document = (41, 128, 1024) if target == GPU else (6, 64, 128)
    shared = system + document
    lengths = [shared + 3 + 29 * row % 150 for row in range(rows)]
    counts = [1 if op == "decode" else 1 + row % 3 for row in range(rows)]
    case = make_case(target, lengths, counts, *shape, dtype=target.half, page_size=64)
    case = with_fp8_cache(case) if is_fp8 else case
    kv, queries, slots = case.kv, case.queries, case.queries.request_slots.tolist()
    for row in range(rows - 1):
        for source, tokens in ((row % 2, shared), (0, system)):
            kv.table[slots[row], : tokens // 64] = kv.table[slots[source], : tokens // 64].clone()
            for entries in (case.keys, case.values):
                entries[row][:tokens] = entries[source][:tokens].clone()

    table, counts = kv.table.cpu().numpy(), np.array(counts)
    runs = find_runs(table, np.array(slots[:-1]), (np.array(lengths) - counts) // 64, least=1)
    assert runs.covered.tolist() == [shared // 64] * (rows - 1) + [0]
    sizes = len(case.q), shape[0] // shape[1], 64, target.kernels.prefix_tiling(case.q, kv), 999
    work = list_work(runs, counts.cumsum() - counts, counts, *sizes)
    firsts = work.part_counts.cumsum() - work.part_counts
    columns = [len(work.items)], *work[:3], firsts, work.part_counts

    own_table = kv.table.clone()
    for slot, covered in zip(slots, runs.covered.tolist(), strict=False):
        own_table[slot] = kv.table[slot].roll(-covered)
    own = replace(queries, kv_lens=queries.kv_lens - 64 * target.ints([*runs.covered, 0]))
    out, log_sums = (
        case.blank_output(),
        torch.full(case.q.shape[:2], torch.nan, device=target.device),
    )
    attend, sinks = getattr(target.kernels, op), case.sinks() if shape[2] == 64 else None
    attend(case.q, replace(kv, table=own_table), own, out, case.scale, None, cap, log_sums, sinks)
    work = PrefixWork(*map(target.ints, columns), parts=999)
    target.kernels.add_prefixes(case.q, kv, work, out, log_sums, case.scale, cap)
    assert_close(out, case.expected(cap=cap, sinks=sinks), target.half)


@on_both_backends
@pytest.mark.parametrize("lead", [40, 200])
def test_a_late_key_that_towers_over_the_first_ones(target, lead):
    def plant(q, keys):
        q[:] = 1
        keys[0][150] = lead / 32**0.5

    dtype = torch.bfloat16 if target == GPU else torch.float32
    case = make_case(target, [200], [1], 2, 1, 32, dtype=dtype, page_size=64, edit=plant)
    out, log_sums = torch.zeros_like(case.q), torch.full((1, 2), -1e30, device=target.device)
    item = [0, 2, int(case.queries.request_slots[0]), 0, 192, 0]
    work = PrefixWork(*map(target.ints, ([1], [item], [0], [0], [0], [1])), parts=1)
    target.kernels.add_prefixes(case.q, case.kv, work, out, log_sums, case.scale)
    assert_close(out, case.expected(), dtype)
