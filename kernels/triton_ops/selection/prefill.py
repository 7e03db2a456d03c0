"""Chooses the blocks of keys that each head of a block of queries reads in sparse prefill.

Keeping the fewest blocks that hold a share of the attention, as a few of the queries measure it,
follows FlexPrefill (Lai et al., 2025) and XAttention (Xu et al., 2025).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import prefill_layout as sizes
from ...layout import PagedKV, Queries
from ...prefill_layout import BlockRule, KeyBlocks, most_query_blocks
from ..attention.cache import (
    FLOOR,
    Geometry,
    capped,
    find_owner,
    page_row,
    page_rows,
    scan_width,
    tile_descriptors,
)
from ..attention.softmax import load_operands, read_tile
from ..attention.tiles import estimate_tiles
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, dot, launch, power_of_two

QUERY_BLOCK, KEY_BLOCK = tl.constexpr(sizes.QUERY_BLOCK), tl.constexpr(sizes.KEY_BLOCK)
SINK_BLOCKS, LOCAL_BLOCKS = tl.constexpr(sizes.SINK_BLOCKS), tl.constexpr(sizes.LOCAL_BLOCKS)
SAMPLES = tl.constexpr(sizes.SAMPLES)
SPLIT_BLOCKS = 32  # of keys, for one program of the estimate
CHUNK_BLOCKS = tl.constexpr(128)  # whose log-sums a program of the choice holds at once
ALWAYS = tl.constexpr(0x7F800000)  # the bits of infinity, which outrank any mass


def choose_key_blocks(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    rule: BlockRule,
    scale: float,
    cap: float | None = None,
) -> KeyBlocks:
    """For each head, the sink and local blocks, and then the heaviest until `rule.share` is held.

    q:  [T, Hq, D] contiguous, of each sequence's last `counts` tokens
    kv: not in FP8

    A block's choice depends only on its own queries and the keys before them.
    """
    geo, card, (rows, heads, _) = Geometry.of(q, kv, scale, cap), card_of(q.device), q.shape
    width, tiles = rule.key_blocks, estimate_tiles(geo, q.element_size(), card)
    spans = queries.first_rows, queries.counts, queries.request_slots, queries.kv_lens, len(queries)
    # A sparse block's place here is its first row over QUERY_BLOCK.
    places = rows // sizes.QUERY_BLOCK
    log_sums = q.new_empty(places, heads, width, sizes.SAMPLES, dtype=torch.float32)
    row_tiles = len(queries) + places * geo.group * sizes.SAMPLES // tiles.rows
    launch(
        _weigh_key_blocks, (row_tiles, ceil_div(width, SPLIT_BLOCKS), geo.kv_heads), card,
        q, kv.k, tile_descriptors(kv, tiles.keys)[0] if tiles.bulk_copy else None, log_sums,
        rule.is_sparse, *spans, kv.table, kv.table.stride(0), width, scale * LOG2_E.value,
        SPLIT=SPLIT_BLOCKS, ROWS=tiles.rows, KEYS=tiles.keys, SCAN=scan_width(queries), geo=geo,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip

    count = most_query_blocks(rows, queries)
    chosen = KeyBlocks(kv.table.new_empty(count, heads, width), kv.table.new_empty(count, heads))
    held = max(256, 4 ** ceil_div(power_of_two(width).bit_length() - 1, 2))  # so few variants
    launch(
        _choose_key_blocks, (count, heads), card,
        log_sums, *chosen, rule.totals, rule.is_sparse, *spans, kv.table, kv.table.stride(0), width,
        rule.share, IS_DENSITY=rule.is_density, HELD=held, SCAN=scan_width(queries), geo=geo,
        num_warps=min(16, ceil_div(held, 512)),
    )  # fmt: skip
    return chosen


@triton.jit(do_not_specialize=["batch", "table_stride", "width"])
def _weigh_key_blocks(
    q: tl.tensor,
    k: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    log_sums: tl.tensor,
    is_sparse: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    """Each sampled query's log-sum-exp over each block of keys, so splits need no merging.

    A tile's rows are (block, query head, sample) triples of one KV head.
    """
    tile, first, head = tl.program_id(0), tl.program_id(1) * SPLIT, tl.program_id(2)
    entries = tl.arange(0, SCAN)
    all_blocks = tl.load(counts + entries, entries < batch, other=0) // QUERY_BLOCK
    sequence, first_tile = find_owner(tl.cdiv(all_blocks * geo.group * SAMPLES, ROWS), tile)
    await_inputs()
    if sequence >= batch:
        return

    count, first_row = tl.load(counts + sequence), tl.load(first_rows + sequence)
    prefix = tl.load(kv_lens + sequence) - count
    triples = (tile - first_tile) * ROWS + tl.arange(0, ROWS)
    starts, samples = triples // (geo.group * SAMPLES) * QUERY_BLOCK, triples % SAMPLES
    live = tl.load(is_sparse + first_row + starts, starts + QUERY_BLOCK <= count, other=0) != 0
    end = tl.max(tl.where(live, prefix + starts + QUERY_BLOCK, 0), 0)
    stop = tl.minimum(first + SPLIT, end // KEY_BLOCK)
    if first >= stop:
        return

    HEADS: tl.constexpr = geo.kv_heads * geo.group
    heads = head * geo.group + triples // SAMPLES % geo.group
    tokens = starts + (samples + 1) * (QUERY_BLOCK // SAMPLES) - 1
    q_rows = ((first_row + tokens) * HEADS + heads).to(tl.int64)
    queries = load_operands(q + q_rows * geo.dim, live, geo)
    lines = ((first_row + starts) // QUERY_BLOCK * HEADS + heads).to(tl.int64)
    targets = log_sums + lines * width * SAMPLES + samples
    cache = (k, None, k, None), table + tl.load(request_slots + sequence) * table_stride, head, end

    clear = tl.maximum(first, tl.minimum((prefix + tl.min(starts, 0)) // KEY_BLOCK, stop))
    for block in tl.range(clear, stop, num_stages=1):
        weight = _log_sum(queries, cache, None, block, prefix + tokens, scale, KEYS, geo)
        tl.store(targets + block * SAMPLES, weight, live)
    if first < clear:
        for block in range(first, clear):
            weight = _log_sum(queries, cache, k_tiles, block, None, scale, KEYS, geo)
            tl.store(targets + block * SAMPLES, weight, live)


@triton.jit
def _log_sum(
    queries: tl.tuple,
    cache: tl.tuple,
    k_tiles: tl.tensor_descriptor,
    block: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """[ROWS], in base 2, over a block's keys up to `last_seen` [ROWS], or over all of them."""
    tensors, pages, head, end = cache
    ROWS: tl.constexpr = queries[0].shape[0]
    peak, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    for part in tl.static_range(KEY_BLOCK // KEYS):
        start = block * KEY_BLOCK + part * KEYS
        if k_tiles is not None:
            keys = k_tiles.load([page_row(pages, head, start, end, geo), 0])
            logits = tl.zeros([ROWS, KEYS], tl.float32)
            logits = capped(dot(queries[0], tl.trans(keys), logits), geo)
        else:
            rows, every = page_rows(pages, head, start, end, KEYS, geo), tl.full([KEYS], 1, tl.int1)
            logits, _ = read_tile(queries, tensors, rows, every, geo)
        if last_seen is not None:
            visible = start + tl.arange(0, KEYS)[None, :] <= last_seen[:, None]
            logits = tl.where(visible, logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
        own = tl.sum(tl.exp2(logits * scale - new_peak[:, None]), 1)
        peak, total = new_peak, own + total * tl.exp2(peak - new_peak) if part > 0 else own
    return peak + tl.log2(tl.where(total == 0, 1.0, total))


@triton.jit(do_not_specialize=["batch", "table_stride", "width"])
def _choose_key_blocks(
    log_sums: tl.tensor,
    blocks: tl.tensor,
    skipped: tl.tensor,
    totals: tl.tensor,
    is_sparse: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    IS_DENSITY: tl.constexpr,
    HELD: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    block, head = tl.program_id(0), tl.program_id(1)
    entries = tl.arange(0, SCAN)
    all_counts = tl.load(counts + entries, entries < batch, other=0)
    sequence, first_block = find_owner(tl.cdiv(all_counts, QUERY_BLOCK), block)
    await_inputs()
    if sequence >= batch:
        return

    HEADS: tl.constexpr = geo.kv_heads * geo.group
    start, kv_len = (block - first_block) * QUERY_BLOCK, tl.load(kv_lens + sequence)
    row = tl.load(first_rows + sequence) + start
    end = tl.minimum(kv_len - tl.load(counts + sequence) + start + QUERY_BLOCK, kv_len)
    count, numbers = tl.cdiv(end, KEY_BLOCK), tl.arange(0, HELD)
    listed = blocks + (block * HEADS + head).to(tl.int64) * width
    is_kept = numbers < count
    if tl.load(is_sparse + row) != 0:
        own = log_sums + (row // QUERY_BLOCK * HEADS + head).to(tl.int64) * width * SAMPLES
        _store_masses(own, listed, count)  # the list's own memory, until the list is known
        tl.debug_barrier()
        bits = tl.load(listed + numbers, is_kept, other=0)
        tl.debug_barrier()
        if IS_DENSITY:
            weights, goal = is_kept.to(tl.float32), share * count
        else:
            weights, goal = bits.to(tl.float32, bitcast=True), share
        is_forced = (numbers < SINK_BLOCKS) | (numbers >= count - LOCAL_BLOCKS)
        ranks = tl.where(is_forced, ALWAYS, tl.minimum(bits & 0x7FFFFFFF, ALWAYS))
        is_kept &= ranks >= _least_rank(ranks, weights, goal)
        tl.atomic_add(totals, (count - tl.sum(is_kept.to(tl.int32), 0)).to(tl.int64), sem="relaxed")
        tl.atomic_add(totals + 1, count.to(tl.int64), sem="relaxed")

    PER_PAGE: tl.constexpr = geo.page_size // KEY_BLOCK
    pages = table + tl.load(request_slots + sequence) * table_stride + numbers // PER_PAGE
    heads = tl.load(pages, is_kept, other=0) * geo.kv_heads + head // geo.group
    places = tl.cumsum(is_kept.to(tl.int32), 0) - 1
    tl.store(listed + places, heads * PER_PAGE + numbers % PER_PAGE, is_kept)
    tl.store(skipped + block * HEADS + head, count - tl.sum(is_kept.to(tl.int32), 0))


@triton.jit
def _store_masses(log_sums: tl.tensor, masses: tl.tensor, count: tl.tensor) -> None:
    """From [count, SAMPLES], the bits of each block's mean share of the samples' attention."""
    chunk, samples = tl.arange(0, CHUNK_BLOCKS), tl.arange(0, SAMPLES)[None, :]
    peak, total = tl.full([SAMPLES], FLOOR, tl.float32), tl.zeros([SAMPLES], tl.float32)
    for first in range(0, count, CHUNK_BLOCKS):
        numbers = (first + chunk)[:, None]
        logits = tl.load(log_sums + numbers * SAMPLES + samples, numbers < count, other=FLOOR)
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[None, :]), 0)
        peak = new_peak
    factors = 1.0 / (total * SAMPLES)
    for first in range(0, count, CHUNK_BLOCKS):
        numbers = (first + chunk)[:, None]
        logits = tl.load(log_sums + numbers * SAMPLES + samples, numbers < count, other=FLOOR)
        mass = tl.sum(tl.exp2(logits - peak[None, :]) * factors[None, :], 1)
        tl.store(masses + first + chunk, mass.to(tl.int32, bitcast=True), first + chunk < count)


@triton.jit
def _least_rank(ranks: tl.tensor, weights: tl.tensor, goal: tl.tensor) -> tl.tensor:
    """The highest rank from which on the weights reach the goal, found bit by bit; else 0."""
    least = 0
    for bit in range(30, -1, -1):
        higher = least | (1 << bit)
        least = tl.where(tl.sum(tl.where(ranks >= higher, weights, 0.0), 0) >= goal, higher, least)
    return least
