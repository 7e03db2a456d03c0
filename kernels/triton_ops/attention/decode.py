"""One query per sequence, over its whole cache, a window of it, or chosen blocks.

The tiles of all sequences are laid end to end and cut into a fixed number of equal shares, as in
Stream-K (Osama et al., 2023); a program takes one share of one KV head. So one grid fills the card
for one long row or hundreds of ragged ones, and a CUDA graph needs no split count. Where a cut
falls inside a sequence, the last program to finish a run of it merges the runs.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import PagedKV, Queries, Selection
from ..launch import (
    LOG2_E,
    arrivals_on,
    arrives_last,
    await_inputs,
    card_of,
    ceil_div,
    launch,
    power_of_two,
)
from .cache import Geometry, block_rows, find_owner, page_rows, scan_width, store_rows
from .softmax import add_sinks, empty_softmax, finish, load_operands, merge_runs, take_in
from .tiles import decode_tiles


def decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    out_log_sums: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Attend from each sequence's last token to its cache, or to its last `window` tokens.

    q:   [T, Hq, D] contiguous; each sequence has one row
    out: [T, Hq, Dv] contiguous; only those rows are written
    cap: a scaled logit x becomes cap * tanh(x / cap)
    out_log_sums: [T, Hq] float32, gets those rows' log-sum-exps in base 2, sinks included
    sinks: [Hq] contiguous, a logit that joins each head's softmax, neither scaled nor capped
    """
    _decode(q, kv, queries, out, scale, window, cap, sinks, None, out_log_sums)


def sparse_decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    selection: Selection,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """As `decode`, but each KV head reads only its selected blocks."""
    _decode(q, kv, queries, out, scale, None, cap, sinks, selection, None)


def _decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    selection: Selection | None,
    out_log_sums: Tensor | None,
) -> None:
    geo, card = Geometry.of(q, kv, scale, cap), card_of(q.device)
    tiles = decode_tiles(geo, q.element_size(), card, sparse=selection is not None)
    heads = min(tiles.rows, geo.group)  # a group too tall for one tile is cut into slices
    slices = geo.kv_heads * ceil_div(geo.group, heads)
    shares = max(1, card.multiprocessors * tiles.resident // slices)
    # Share s keeps its run of sequence b at s + b: both only grow along the work, so none collide.
    partials = q.new_empty(shares + len(queries), *out.shape[1:], dtype=torch.float32)
    log_sums = q.new_empty(partials.shape[:2], dtype=torch.float32)
    arrivals = arrivals_on(q.device)
    units = selection.blocks if selection else kv.table
    stride = units.shape[-1] if selection else units.stride(0)
    launch(
        _attend_runs, (slices, shares), card,
        q, kv.k, kv.k_scales, kv.v, kv.v_scales, out, out_log_sums, partials, log_sums, arrivals,
        queries.first_rows, queries.request_slots, queries.kv_lens, len(queries),
        units, stride, selection.kept if selection else None, scale * LOG2_E.value, sinks,
        UNIT=selection.block_size if selection else geo.page_size, WINDOW=window or 0,
        HEADS=power_of_two(heads), ROWS=tiles.rows, KEYS=tiles.keys,
        SCAN=scan_width(queries), geo=replace(geo, paired=tiles.paired),
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


@triton.jit
def _visible_range(
    kv_lens: tl.tensor,
    kept: tl.tensor,
    sequence: tl.tensor,
    batch: tl.tensor,
    UNIT: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """First and one-past-last token to read, counted along the listed units, and their tiles."""
    end = tl.load(kv_lens + sequence, sequence < batch, other=0)
    if kept is not None:
        end -= (tl.cdiv(end, UNIT) - tl.load(kept + sequence, sequence < batch, other=0)) * UNIT
    begin = tl.maximum(end - WINDOW, 0) if WINDOW > 0 else end * 0
    return begin, end, tl.cdiv(end, KEYS) - begin // KEYS


@triton.jit(do_not_specialize=["batch", "units_stride"])
def _attend_runs(
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    out: tl.tensor,
    out_log_sums: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    arrivals: tl.tensor,
    first_rows: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    units: tl.tensor,
    units_stride: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    UNIT: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (geo.group + HEADS - 1) // HEADS
    ALL_HEADS: tl.constexpr = geo.kv_heads * geo.group
    head, share = tl.program_id(0) // SLICES, tl.program_id(1)
    first_head = head * geo.group + (tl.program_id(0) % SLICES) * HEADS
    heads = (head + 1) * geo.group - first_head
    lanes, tensors = tl.arange(0, ROWS), (k, k_scales, v, v_scales)

    _, _, all_tiles = _visible_range(kv_lens, kept, tl.arange(0, SCAN), batch, UNIT, WINDOW, KEYS)
    work = tl.sum(all_tiles, 0)
    size = tl.maximum(tl.cdiv(work, tl.num_programs(1)), 2)  # smaller runs cost more to merge
    cursor = share * size
    stop = tl.minimum(cursor + size, work)
    sequence, sequence_start = find_owner(all_tiles, cursor)

    while cursor < stop:
        begin, end, tiles = _visible_range(kv_lens, kept, sequence, batch, UNIT, WINDOW, KEYS)
        row = tl.load(first_rows + sequence).to(tl.int64) * ALL_HEADS + first_head
        listing = (
            tl.load(request_slots + sequence) if kept is None else sequence * geo.kv_heads + head
        )
        listed = units + listing * units_stride
        run_stop = tl.minimum(stop, sequence_start + tiles)
        await_inputs()  # as late as can be: all so far was known before the step began
        queries = load_operands(q + (row + lanes) * geo.dim, lanes < heads, geo)

        softmax = empty_softmax(ROWS, geo)
        skipped = begin // KEYS - sequence_start
        for tile in range(cursor + skipped, run_stop + skipped):
            tokens = tile * KEYS + tl.arange(0, KEYS)
            valid = (tokens >= begin) & (tokens < end) if WINDOW > 0 else tokens < end
            if kept is None:
                rows = page_rows(listed, head, tile * KEYS, end, KEYS, geo)
            else:
                rows = block_rows(listed, head, tokens, end, UNIT, geo)
            softmax = take_in(softmax, queries, tensors, rows, valid, valid[None, :], scale, geo)
        output, log_sum = finish(softmax, geo)
        if sinks is not None:
            counted = (lanes < heads) & (cursor == sequence_start)  # in a sequence's first run
            output, log_sum = add_sinks(output, log_sum, sinks + first_head + lanes, counted)

        if run_stop - cursor == tiles:
            live = lanes < tl.where(tiles > 0, heads, 0)  # a padding entry has no tiles
            store_rows(out + (row + lanes) * geo.value_dim, live, output, geo.value_dim)
            if out_log_sums is not None:
                tl.store(out_log_sums + row + lanes, log_sum, live)
        else:
            places = (share + sequence) * ALL_HEADS + first_head + lanes
            store_rows(partials + places * geo.value_dim, lanes < heads, output, geo.value_dim)
            tl.store(log_sums + places, log_sum, lanes < heads)
            first_share = sequence_start // size
            runs = (sequence_start + tiles - 1) // size - first_share + 1
            counter = arrivals + first_share * tl.num_programs(0) + tl.program_id(0)
            if arrives_last(counter, runs):
                members = tl.arange(0, HEADS)
                firsts = (first_share + sequence) * ALL_HEADS + first_head + members
                merged, merged_sum = merge_runs(
                    partials, log_sums, firsts, members < heads, runs, ALL_HEADS, geo
                )
                store_rows(
                    out + (row + members) * geo.value_dim, members < heads, merged, geo.value_dim
                )
                if out_log_sums is not None:
                    tl.store(out_log_sums + row + members, merged_sum, members < heads)
        cursor, sequence_start = run_stop, run_stop
        sequence += 1
