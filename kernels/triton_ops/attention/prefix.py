"""Attention to a prefix that many rows share, read once for all of them.

This is the decomposition of Hydragen (Juravsky et al., 2024): the rows' queries go through the
shared keys together, as one matrix product, and the result is merged with each row's attention to
its own keys by their log-sum-exps. A fixed grid walks a work list, so one graph serves any groups.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import PagedKV, PrefixWork, Tiling
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, launch
from .cache import Geometry, load_rows, store_rows, tile_descriptors
from .softmax import MOST_WEIGHT, absorb_whole, empty_softmax, finish, load_operands, merge_runs
from .tiles import prefix_tiles

MERGED_HEADS = 8


def prefix_tiling(q: Tensor, kv: PagedKV) -> Tiling:
    """How the work should be cut, for queries of this type and these heads."""
    geo, card = Geometry.of(q, kv), card_of(q.device)
    tiles = prefix_tiles(geo, q.element_size(), card)
    return Tiling(tiles.rows, max(1, card.multiprocessors * tiles.resident // geo.kv_heads))


def add_prefixes(
    q: Tensor,
    kv: PagedKV,
    work: PrefixWork,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    cap: float | None = None,
) -> None:
    """Merge each member row's attention to its shared prefixes into its attention to the rest.

    q:        [T, Hq, D] contiguous
    out:      [T, Hq, Dv] contiguous; the rows that share nothing are left alone
    log_sums: [T, Hq] float32, in base 2, of the attention that is in `out`

    Sinks belong to that attention, which every row has, and reach the merge through `log_sums`.
    """
    geo, card = Geometry.of(q, kv, scale, cap), card_of(q.device)
    tiles = prefix_tiles(geo, q.element_size(), card)
    partials = out.new_empty(work.parts, *out.shape[1:])
    part_sums = out.new_empty(partials.shape[:2], dtype=torch.float32)
    k_tiles, v_tiles = tile_descriptors(kv, tiles.keys) if tiles.bulk_copy else (None, None)
    grid = prefix_tiling(q, kv).programs, geo.kv_heads
    if geo.is_fp8 and q.dtype == torch.bfloat16:
        q = q.half()  # as in `extend`
    launch(
        _attend_prefixes, grid, card,
        q, kv.k, kv.k_scales, kv.v, kv.v_scales, k_tiles, v_tiles, partials, part_sums,
        work.count, work.items, work.member_rows, work.member_parts, kv.table, kv.table.stride(0),
        scale * LOG2_E.value, HOLD_PEAK=q.dtype != torch.float16,
        ROWS=tiles.rows, KEYS=tiles.keys, geo=geo,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip
    launch(
        _merge_prefixes, (len(out), ceil_div(out.shape[1], MERGED_HEADS)), card,
        out, log_sums, partials, part_sums, work.first_parts, work.part_counts,
        LANES=MERGED_HEADS, geo=geo,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride"])
def _attend_prefixes(
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    partials: tl.tensor,
    part_sums: tl.tensor,
    count: tl.tensor,
    items: tl.tensor,
    member_rows: tl.tensor,
    member_parts: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    HOLD_PEAK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = geo.kv_heads * geo.group
    head, number, total = tl.program_id(1), tl.program_id(0), tl.load(count)
    tensors = k, k_scales, v, v_scales
    await_inputs()
    while number < total:
        item = items + number * 6
        pairs = tl.load(item) + tl.arange(0, ROWS)
        live = pairs < tl.load(item + 1)
        pages = table + tl.load(item + 2) * table_stride
        begin, end, split = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        members, heads = pairs // geo.group, head * geo.group + pairs % geo.group
        rows = tl.load(member_rows + members, live, other=0).to(tl.int64) * HEADS + heads
        queries = load_operands(q + rows * geo.dim, live, geo)

        cache, first, stop = (tensors, pages, head, end), begin // KEYS, end // KEYS
        softmax = empty_softmax(ROWS, geo)
        if HOLD_PEAK:  # that of the first tile, as in `extend`
            softmax = _absorb_slowly(softmax, queries, cache, first, first + 1, scale, KEYS, geo)
        # Were the loop allowed to be empty, ptxas would wait for each matrix instruction in turn.
        if first + HOLD_PEAK < stop:
            for step in range(first + HOLD_PEAK, stop):
                softmax = absorb_whole(
                    softmax,
                    queries,
                    cache,
                    k_tiles,
                    v_tiles,
                    step * KEYS,
                    scale,
                    HOLD_PEAK,
                    KEYS,
                    geo,
                )
        if HOLD_PEAK and tl.max(softmax[1], 0) > MOST_WEIGHT:
            softmax = empty_softmax(ROWS, geo)
            softmax = _absorb_slowly(softmax, queries, cache, first, stop, scale, KEYS, geo)
        output, log_sum = finish(softmax, geo)
        parts = tl.load(member_parts + members, live, other=0) + split
        rows = parts.to(tl.int64) * HEADS + heads
        store_rows(partials + rows * geo.value_dim, live, output, geo.value_dim)
        tl.store(part_sums + rows, log_sum, live)
        number += tl.num_programs(0)


@triton.jit
def _absorb_slowly(
    softmax: tl.tuple,
    queries: tl.tuple,
    cache: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tuple:
    """With a running peak, and with no pipeline, whose buffers would crowd a program out."""
    for step in tl.range(first, stop, num_stages=1):
        start = step * KEYS
        softmax = absorb_whole(softmax, queries, cache, None, None, start, scale, False, KEYS, geo)
    return softmax


@triton.jit
def _merge_prefixes(
    out: tl.tensor,
    log_sums: tl.tensor,
    partials: tl.tensor,
    part_sums: tl.tensor,
    first_parts: tl.tensor,
    part_counts: tl.tensor,
    LANES: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = geo.kv_heads * geo.group
    token, heads = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    first, count = tl.load(first_parts + token), tl.load(part_counts + token)
    live, rows = heads < HEADS, token.to(tl.int64) * HEADS + heads
    await_inputs()
    if count > 0:
        starts = out + rows * geo.value_dim
        own = load_rows(starts, live, 0, geo.value_tile, geo.value_dim).to(tl.float32)
        own_sum = tl.load(log_sums + rows, live, other=0.0)
        firsts = first * HEADS + heads
        shared, shared_sum = merge_runs(partials, part_sums, firsts, live, count, HEADS, geo)
        share = 1.0 / (1.0 + tl.exp2(own_sum - shared_sum))
        store_rows(starts, live, own + (shared - own) * share[:, None], geo.value_dim)
