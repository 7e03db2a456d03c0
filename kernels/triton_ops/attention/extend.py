"""Many queries per sequence: prefill, chunks over a cached prefix, and short dense passes.

A tile's rows are (token, query head) pairs of one KV head, so a group reads its keys once.

A causal pass takes a row's softmax peak from its nearest keys, and holds it for all the others
(after FlashDecoding++, Hong et al., 2023). That spares a maximum and a rescaling for each tile,
and loses nothing in a type with float32's exponent, unless a far key beats the peak by some 70
nats. A tile in which one does is computed again with a running peak.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Mask, PagedKV, Queries
from ..launch import LOG2_E, Card, await_inputs, card_of, ceil_div, launch
from .cache import (
    Geometry,
    find_owner,
    page_rows,
    scan_width,
    store_rows,
    tile_descriptors,
)
from .softmax import (
    MOST_WEIGHT,
    absorb_whole,
    add_sinks,
    empty_softmax,
    finish,
    load_operands,
    merge_runs,
    take_in,
)
from .tiles import AttentionTiles, extend_tiles

MAX_SPLITS = 64
MERGED_PAIRS = 4


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    lengths: Tensor,
    longest: int,
    out: Tensor,
    scale: float,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> None:
    """Attention with no cache, within sequences packed in q [T, Hq, D] and k, v [T, Hkv, D]."""
    kv = PagedKV.from_packed(k, v, starts, longest)
    queries = Queries.without_prefix(starts, lengths, longest)
    extend(q, kv, queries, out, scale, causal=causal, sinks=sinks)


def extend(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    causal: bool = True,
    mask: Mask | None = None,
    sinks: Tensor | None = None,
) -> None:
    """Attend from each sequence's last `counts` tokens to its cache.

    q:      [T, Hq, D] contiguous
    out:    [T, Hq, Dv] contiguous; only the queries' rows are written
    window: a query sees itself and the `window - 1` tokens before it; no earlier page is read
    cap:    a scaled logit x becomes cap * tanh(x / cap)
    mask:   hides more keys; a query that sees none gives 0
    sinks:  [Hq] contiguous, a logit that joins each head's softmax, neither scaled nor capped
    """
    tiles = extend_tiles(Geometry.of(q, kv), q.element_size(), card_of(q.device), short=0)
    _extend(q, kv, queries, tiles, out, None, scale, window, cap, sinks, causal, mask)


def attend_in_part(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    scale: float,
    causal: bool,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`extend` of one sequence over a part of its keys, for merging with the other parts.

    sinks:   for only one of the parts
    returns: outputs [count, Hq, Dv] and base-2 log-sum-exps [count, Hq], in float32
    """
    tiles = extend_tiles(Geometry.of(q, kv), q.element_size(), card_of(q.device), short=0)
    out, log_sums = _runs(q, kv, queries, splits=1)
    _extend(q, kv, queries, tiles, out, log_sums, scale, None, cap, sinks, causal, None)
    return out[0, :, :, 0], log_sums[0, :, :, 0]


def short_pass(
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
    """Causal `extend` for few queries over a long cache, which is split to fill the card.

    out_log_sums: as in `decode`
    """
    geo, card = Geometry.of(q, kv), card_of(q.device)
    tiles = extend_tiles(geo, q.element_size(), card, short=queries.longest)
    splits = _split_count(_row_tiles(q, queries, geo, tiles) * geo.kv_heads, tiles, card)
    partials, log_sums = _runs(q, kv, queries, splits)
    _extend(q, kv, queries, tiles, partials, log_sums, scale, window, cap, sinks, True, None)
    launch(
        _merge_splits, (ceil_div(queries.longest * q.shape[1], MERGED_PAIRS), len(queries)), card,
        partials, log_sums, out, out_log_sums, queries.first_rows, queries.counts,
        queries.longest, splits, PAIRS=MERGED_PAIRS, geo=geo,
    )  # fmt: skip


def _runs(q: Tensor, kv: PagedKV, queries: Queries, splits: int) -> tuple[Tensor, Tensor]:
    """Room for outputs [B, longest, Hq, splits, Dv] and their log-sum-exps."""
    log_sums = q.new_empty(len(queries), queries.longest, q.shape[1], splits, dtype=torch.float32)
    return log_sums.new_empty(*log_sums.shape, kv.v.shape[3]), log_sums


def _row_tiles(q: Tensor, queries: Queries, geo: Geometry, tiles: AttentionTiles) -> int:
    return min(
        len(queries) * ceil_div(queries.longest * geo.group, tiles.rows),
        len(queries) + q.shape[0] * geo.group // tiles.rows,
    )


def _split_count(programs: int, tiles: AttentionTiles, card: Card) -> int:
    """The fewest splits whose last wave of programs leaves little of the card idle."""
    wave = card.multiprocessors * tiles.resident
    for splits in range(1, MAX_SPLITS):
        if programs * splits >= 0.9 * wave * ceil_div(programs * splits, wave):
            return splits
    return MAX_SPLITS


def _extend(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    tiles: AttentionTiles,
    out: Tensor,
    log_sums: Tensor | None,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    causal: bool,
    mask: Mask | None,
) -> None:
    """With `log_sums`, it and `out` are laid out as `_runs` has them."""
    geo = Geometry.of(q, kv, scale, cap)
    splits = 1 if log_sums is None else log_sums.shape[3]
    k_tiles, v_tiles = tile_descriptors(kv, tiles.keys) if tiles.bulk_copy else (None, None)
    if geo.is_fp8 and q.dtype == torch.bfloat16:
        q = q.half()  # cast in the kernel, queries would be held in registers, not shared memory
    launch(
        _attend_tile, (_row_tiles(q, queries, geo, tiles), geo.kv_heads, splits), card_of(q.device),
        q, kv.k, kv.k_scales, kv.v, kv.v_scales, k_tiles, v_tiles, out, log_sums,
        queries.first_rows, queries.counts, queries.request_slots, queries.kv_lens, len(queries),
        queries.longest, kv.table, kv.table.stride(0),
        mask.visible if mask else None, mask.starts if mask else None, scale * LOG2_E.value, sinks,
        CAUSAL=causal or bool(window), WINDOW=window or 0,
        HOLD_PEAK=causal and not mask and q.dtype != torch.float16,
        ROWS=tiles.rows, KEYS=tiles.keys, SCAN=scan_width(queries),
        geo=replace(geo, paired=tiles.paired),
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "longest", "table_stride"])
def _attend_tile(
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    out: tl.tensor,
    log_sums: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    longest: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    mask: tl.tensor,
    mask_starts: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    HOLD_PEAK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    entries = tl.arange(0, SCAN)
    all_counts = tl.load(counts + entries, entries < batch, other=0)
    sequence, first_tile = find_owner(tl.cdiv(all_counts * geo.group, ROWS), tile)
    await_inputs()
    if sequence >= batch:
        return

    count, kv_len = tl.load(counts + sequence), tl.load(kv_lens + sequence)
    pages = table + tl.load(request_slots + sequence) * table_stride
    # The longest start first: a sequence's last tiles, and a prompt that an earlier step began.
    first_pair = (tl.cdiv(count * geo.group, ROWS) - 1 - (tile - first_tile)) * ROWS
    pairs = first_pair + tl.arange(0, ROWS)
    tokens = pairs // geo.group
    live = tokens < count
    HEADS: tl.constexpr = geo.kv_heads * geo.group
    own_rows = tokens * HEADS + head * geo.group + pairs % geo.group
    q_rows = (tl.load(first_rows + sequence) * HEADS + own_rows).to(tl.int64)
    queries = load_operands(q + q_rows * geo.dim, live, geo)

    prefix = kv_len - count
    earliest = prefix + first_pair // geo.group
    end = (
        tl.minimum(prefix + (first_pair + ROWS - 1) // geo.group + 1, kv_len) if CAUSAL else kv_len
    )
    first = tl.maximum(earliest + 1 - WINDOW, 0) // KEYS if WINDOW > 0 else 0
    share = tl.cdiv(tl.cdiv(end, KEYS) - first, splits)
    first += split * share
    stop = tl.minimum(first + share, tl.cdiv(end, KEYS))
    tensors = k, k_scales, v, v_scales
    cache = tensors, pages, head, end
    last_seen = prefix + tokens if CAUSAL else tl.full([ROWS], -1, tl.int32) + end
    lines = None
    if mask is not None:
        lines = mask + tl.load(mask_starts + sequence) + tokens.to(tl.int64) * kv_len
    clear = first
    if mask is None:
        whole = (earliest if CAUSAL else kv_len) // KEYS
        # A split that ends before the rows' own tokens takes its peak from its last tile.
        clear = tl.maximum(first, tl.minimum(whole, stop - HOLD_PEAK))
    softmax = absorb_tiles(
        queries, cache, k_tiles, v_tiles, first, clear, stop, last_seen, lines, live, scale,
        WINDOW, HOLD_PEAK, KEYS, geo,
    )  # fmt: skip

    output, log_sum = finish(softmax, geo)
    if sinks is not None:
        output, log_sum = add_sinks(output, log_sum, sinks + own_rows % HEADS, live & (split == 0))
    if log_sums is not None:
        q_rows = (sequence * longest * HEADS + own_rows).to(tl.int64) * splits + split
        tl.store(log_sums + q_rows, log_sum, live)
    store_rows(out + q_rows * geo.value_dim, live, output, geo.value_dim)


@triton.jit
def absorb_tiles(
    queries: tl.tuple,
    cache: tl.tuple,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    first: tl.tensor,
    clear: tl.tensor,
    stop: tl.tensor,
    last_seen: tl.tensor,
    lines: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    HOLD_PEAK: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tuple:
    """The softmax over the tiles of keys from `first` to `stop`.

    Those from `clear` on hold the rows' own tokens, and the first few may cross a window's edge.
    Every row sees the tiles between them whole, so those need no mask.
    """
    inside = first
    if WINDOW > 0:
        inside = tl.minimum(tl.maximum(tl.cdiv(cache[3] - WINDOW, KEYS), first), clear)
    softmax = _absorb_masked(
        queries, cache, (first, inside, clear, stop), last_seen, lines, live, scale,
        WINDOW, KEYS, geo,
    )  # fmt: skip
    # Were the loop allowed to be empty, ptxas would wait for each matrix instruction in turn.
    if lines is None and inside < clear:
        for step in range(inside, clear):
            softmax = absorb_whole(
                softmax, queries, cache, k_tiles, v_tiles, step * KEYS, scale, HOLD_PEAK, KEYS, geo
            )
    if HOLD_PEAK and tl.max(softmax[1], 0) > MOST_WEIGHT:
        softmax = _absorb_masked(
            queries, cache, (first, first, first, stop), last_seen, lines, live, scale,
            WINDOW, KEYS, geo,
        )  # fmt: skip
    return softmax


@triton.jit
def _absorb_masked(
    queries: tl.tuple,
    cache: tl.tuple,
    bounds: tl.tuple,
    last_seen: tl.tensor,
    mask_lines: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tuple:
    """The softmax over two runs of tiles, each row up to its `last_seen` key.

    bounds: each run's first tile, and one past its last; with no window, the first run is empty
    """
    tensors, pages, head, end = cache
    first, pause, resume, stop = bounds
    begin, early = tl.min(last_seen, 0) + 1 - WINDOW, pause - first if WINDOW > 0 else 0
    softmax = empty_softmax(live.shape[0], geo)
    STAGES: tl.constexpr = 1 if WINDOW == 0 and mask_lines is None else 2
    for turn in tl.range(resume - early, stop, num_stages=STAGES):
        step = tl.where(turn < resume, turn - resume + pause, turn) if WINDOW > 0 else turn
        keys = step * KEYS + tl.arange(0, KEYS)
        valid = keys < end
        visible = keys[None, :] <= last_seen[:, None]
        if WINDOW > 0:
            valid &= keys >= begin  # a page behind the window has been freed, and may hold NaN
            visible &= keys[None, :] > last_seen[:, None] - WINDOW
        if mask_lines is not None:
            places = mask_lines[:, None] + keys[None, :]
            visible &= tl.load(places, visible & live[:, None], other=0) != 0
        rows = page_rows(pages, head, step * KEYS, end, KEYS, geo)
        softmax = take_in(softmax, queries, tensors, rows, valid, visible, scale, geo)
    return softmax


@triton.jit(do_not_specialize=["longest", "splits"])
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    out_log_sums: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    longest: tl.tensor,
    splits: tl.tensor,
    PAIRS: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = geo.kv_heads * geo.group
    pairs, sequence = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), tl.program_id(1)
    live = pairs < tl.load(counts + sequence) * HEADS
    rows = tl.load(first_rows + sequence).to(tl.int64) * HEADS + pairs
    await_inputs()
    firsts = (sequence * longest * HEADS + pairs) * splits
    merged, log_sum = merge_runs(partials, log_sums, firsts, live, splits, 1, geo)
    store_rows(out + rows * geo.value_dim, live, merged, geo.value_dim)
    if out_log_sums is not None:
        tl.store(out_log_sums + rows, log_sum, live)
