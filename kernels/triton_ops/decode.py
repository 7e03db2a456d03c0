"""One query per sequence, over its whole cache, a window of it, or chosen blocks.

The tiles of all (sequence, KV head) pairs are laid end to end and shared evenly among a fixed
number of programs, as in Stream-K (Osama et al., 2023). So one grid fills the card for one long
row or hundreds of ragged ones, and a CUDA graph needs no split count.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layout import PagedKV, Queries, Selection
from .attention import (
    LOG2_E,
    Geometry,
    absorb,
    cache_rows,
    empty_softmax,
    find_owner,
    finish,
    key_logits,
    load_queries,
    load_values,
    merge_runs,
    scan_width,
    store_rows,
)
from .launch import await_inputs, card_of, ceil_div, launch
from .tiles import decode_tiles


def decode(
    q: Tensor, kv: PagedKV, queries: Queries, out: Tensor, scale: float, window: int | None = None
) -> None:
    """Attend from each sequence's last token to its cache, or to its last `window` tokens.

    q:   [T, Hq, D] contiguous; each sequence has one row
    out: [T, Hq, Dv] contiguous; only those rows are written
    """
    _decode(q, kv, queries, out, scale, window, None)


def sparse_decode(
    q: Tensor, kv: PagedKV, queries: Queries, out: Tensor, scale: float, selection: Selection
) -> None:
    """As `decode`, but each KV head reads only its selected blocks."""
    _decode(q, kv, queries, out, scale, None, selection)


def _decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None,
    selection: Selection | None,
) -> None:
    geo, card = Geometry.of(q, kv), card_of(q.device)
    tiles = decode_tiles(geo, q.element_size(), card, sparse=selection is not None)
    programs = card.multiprocessors * tiles.resident
    heads = min(tiles.rows, geo.group)
    pairs = len(queries) * geo.kv_heads * ceil_div(geo.group, heads)
    # Program p's run of pair n is kept at p + n: both only grow along the work, so none collide.
    partials = q.new_empty(programs + pairs, heads, geo.value_dim, dtype=torch.float32)
    log_sums = q.new_empty(programs + pairs, heads, dtype=torch.float32)
    runs = q.new_empty(pairs, 2, dtype=torch.int32)
    units = selection.blocks if selection else kv.table
    launch(
        _attend_runs, (programs,), card,
        q, kv.k, kv.v, out, partials, log_sums, runs,
        queries.first_rows, queries.seats, queries.kv_lens, len(queries),
        units, units.shape[-1], selection.kept if selection else None, scale * LOG2_E,
        UNIT=selection.block_size if selection else geo.page_size, WINDOW=window or 0,
        HEADS=heads, ROWS=tiles.rows, KEYS=tiles.keys, SCAN=scan_width(queries), geo=geo,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    launch(
        _merge_pairs, (len(queries), q.shape[1]), card,
        partials, log_sums, runs, out, queries.first_rows, queries.kv_lens,
        HEADS=heads, geo=geo, num_warps=1, num_stages=1,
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
    v: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    runs: tl.tensor,
    first_rows: tl.tensor,
    seats: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    units: tl.tensor,
    units_stride: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    UNIT: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (geo.group + HEADS - 1) // HEADS  # of a group too tall for one tile
    PAIRS: tl.constexpr = geo.kv_heads * SLICES
    program = tl.program_id(0)
    _, _, all_tiles = _visible_range(kv_lens, kept, tl.arange(0, SCAN), batch, UNIT, WINDOW, KEYS)
    work = tl.sum(all_tiles, 0) * PAIRS
    share = tl.cdiv(work, tl.num_programs(0))
    cursor = program * share
    stop = tl.minimum(cursor + share, work)
    sequence, sequence_start = find_owner(all_tiles * PAIRS, cursor)
    await_inputs()

    while cursor < stop:
        begin, end, tiles = _visible_range(kv_lens, kept, sequence, batch, UNIT, WINDOW, KEYS)
        if tiles > 0:
            part = (cursor - sequence_start) // tiles
            pair_start = sequence_start + part * tiles
            run_stop = tl.minimum(stop, pair_start + tiles)
            head = part // SLICES
            lanes = tl.arange(0, ROWS)
            members = (part % SLICES) * HEADS + lanes
            live = (lanes < HEADS) & (members < geo.group)
            q_rows = (tl.load(first_rows + sequence) * geo.kv_heads + head) * geo.group + members
            queries = load_queries(q + q_rows * geo.dim, live, geo)
            listing = tl.load(seats + sequence) if kept is None else sequence * geo.kv_heads + head
            listed = units + listing * units_stride

            softmax = empty_softmax(ROWS, geo)
            skipped = begin // KEYS - pair_start
            for tile in range(cursor + skipped, run_stop + skipped):
                tokens = tile * KEYS + tl.arange(0, KEYS)
                valid = (tokens >= begin) & (tokens < end) if WINDOW > 0 else tokens < end
                rows = cache_rows(listed, head, tile * KEYS, valid, UNIT, KEYS, geo)
                logits = key_logits(queries, k, rows, valid, geo)
                logits = tl.where(valid[None, :], logits, float("-inf"))
                softmax = absorb(softmax, logits, load_values(v, rows, valid, geo), scale)
            output, log_sum = finish(softmax)

            pair = sequence * PAIRS + part
            if run_stop - cursor == tiles:
                store_rows(out + q_rows * geo.value_dim, live, output, geo.value_dim)
            else:
                slots = (program + pair) * HEADS + lanes
                store_rows(partials + slots * geo.value_dim, live, output, geo.value_dim)
                tl.store(log_sums + slots, log_sum, live)
            if cursor == pair_start:
                tl.store(runs + 2 * pair, program + pair)
                tl.store(runs + 2 * pair + 1, (pair_start + tiles - 1) // share - program + 1)
            cursor = run_stop
        if cursor == sequence_start + tiles * PAIRS:
            sequence += 1
            sequence_start = cursor


@triton.jit
def _merge_pairs(
    partials: tl.tensor,
    log_sums: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    first_rows: tl.tensor,
    kv_lens: tl.tensor,
    HEADS: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (geo.group + HEADS - 1) // HEADS
    sequence, head = tl.program_id(0), tl.program_id(1)
    member = head % geo.group
    pair = (sequence * geo.kv_heads + head // geo.group) * SLICES + member // HEADS
    row = tl.load(first_rows + sequence) * geo.kv_heads * geo.group + head
    is_real = tl.load(kv_lens + sequence) > 0
    await_inputs()
    first = tl.load(runs + 2 * pair) * HEADS + member % HEADS
    count = tl.load(runs + 2 * pair + 1)
    if is_real & (count > 1):
        merge_runs(partials, log_sums, out + row * geo.value_dim, first, count, HEADS, geo)
