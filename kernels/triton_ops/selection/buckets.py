"""The best blocks of each bucket of a row, in place of the best of the whole row.

The stretches are dealt out to the buckets in turn, so every bucket is a sample of the whole row,
and gets its part of the budget (Key et al., 2024). Attention is shared out within a bucket too, so
no bucket waits for another: one kernel weighs and ranks, and spreads any row over the card.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ... import layout
from ...layout import KeyCodes, PagedKV, Queries, Selection
from ..attention.cache import Geometry, page_row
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
from .blocks import channel_tile, threshold_of
from .estimate import MOST_HEADS, STAGES, block_masses, load_probe, mass_dtype, padded_group

WARPS_PER_SM = 16
MOST_PARTS = 8  # programs that weigh one bucket
AHEAD = 4
REGISTERS = 128
LANES = tl.constexpr(32)


def top_of_buckets(
    q: Tensor,
    kv: PagedKV,
    copy: KeyCodes,
    queries: Queries,
    kept: Tensor,
    scale: float,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
) -> Selection:
    """Pick kept[b] blocks for each KV head: the sink and local ones, and each bucket's best.

    A block's score is its share of what the copy predicts that a query head gives to its bucket,
    summed over the heads of a KV head. The choice does not depend on the batch.

    q:    [T, Hq, D] contiguous
    kept: [B] int32, enough for the sink and local blocks; at least one block is local
    """
    geo, card, batch = Geometry.of(q, kv), card_of(q.device), len(queries)
    width, warps = kv.table.shape[1] * geo.page_size // block_size, ceil_div(copy.stretch, 128)
    buckets = ceil_div(width, layout.BUCKET_BLOCKS)
    room = card.multiprocessors * WARPS_PER_SM // (warps * batch * geo.kv_heads * buckets)
    parts = min(MOST_PARTS, max(1, power_of_two(room + 1) // 2))
    masses = q.new_empty(
        batch, geo.kv_heads, buckets, geo.group, layout.BUCKET_BLOCKS, dtype=mass_dtype(q)
    )
    blocks = kept.new_empty(batch, geo.kv_heads, width)
    launch(
        _top_of_bucket, (batch * geo.kv_heads * parts, buckets), card,
        q, copy.words, copy.bins, masses, arrivals_on(q.device), blocks, width,
        kv.table, kv.table.stride(0), queries.first_rows, queries.request_slots, queries.kv_lens,
        kept, sink_blocks, local_blocks, scale * LOG2_E.value, parts,
        BLOCK=block_size, STRETCH=copy.stretch, BITS=copy.bits, BUCKET=layout.BUCKET_BLOCKS,
        HEADS=min(padded_group(geo), MOST_HEADS), TILE=channel_tile(geo.dim), AHEAD=AHEAD,
        RANKED=max(n for n in range(1, 9) if geo.group % n == 0), geo=geo,
        num_warps=warps, num_stages=STAGES, maxnreg=REGISTERS,
    )  # fmt: skip
    return Selection(blocks, kept, block_size)


@triton.jit(do_not_specialize=["width", "table_stride", "sink", "local", "parts"])
def _top_of_bucket(
    q: tl.tensor,
    words: tl.tensor,
    bins: tl.tensor,
    masses: tl.tensor,
    arrivals: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    first_rows: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    kept: tl.tensor,
    sink: tl.tensor,
    local: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    BITS: tl.constexpr,
    BUCKET: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    AHEAD: tl.constexpr,
    RANKED: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    """Of the programs that weigh a bucket, the last to finish ranks it.

    The list has each bucket's choice in turn, and then the sink and local blocks.
    """
    BLOCKS: tl.constexpr = STRETCH // BLOCK
    line, part, bucket = tl.program_id(0) // parts, tl.program_id(0) % parts, tl.program_id(1)
    sequence, head = line // geo.kv_heads, line % geo.kv_heads
    kv_len = tl.load(kv_lens + sequence)
    count = tl.cdiv(kv_len, BLOCK)
    scored = tl.maximum(count - sink - local, 0)
    end = tl.where(scored > 0, sink + scored, 0)
    buckets = tl.maximum(tl.cdiv(end, BUCKET), 1)
    if bucket >= buckets:
        return
    pages = table + tl.load(request_slots + sequence) * table_stride
    wanted = tl.load(kept + sequence) - (count - scored)
    q_row = (tl.load(first_rows + sequence) * geo.kv_heads + head).to(tl.int64) * geo.group
    chosen += line.to(tl.int64) * width
    own = line * tl.num_programs(1) + bucket
    masses += own.to(tl.int64) * geo.group * BUCKET

    # In proportion to the blocks that were dealt, so that no bucket is asked for too many.
    first = _dealt_before(bucket, buckets, sink, end, BLOCKS) * wanted // tl.maximum(scored, 1)
    stop = _dealt_before(bucket + 1, buckets, sink, end, BLOCKS) * wanted // tl.maximum(scored, 1)
    first, stop = first.to(tl.int32), stop.to(tl.int32)
    turns = tl.cdiv(tl.cdiv(end, BLOCKS) - bucket, buckets)
    every = tl.arange(0, BUCKET // BLOCKS)
    leaders = (every * buckets + bucket) * BLOCKS  # the first block of each stretch
    places = _cached_at(leaders, leaders < end, pages, geo.page_size // BLOCK)
    if AHEAD > 0:
        PER_PAGE: tl.constexpr = geo.page_size // STRETCH
        rows = (places // BLOCKS // PER_PAGE * geo.kv_heads + head) * PER_PAGE
        rows = (rows + places // BLOCKS % PER_PAGE).to(tl.int64)
        is_early = (leaders < end) & (every % parts == part) & (every < AHEAD * parts)
        _prefetch(words, rows, is_early, STRETCH * BITS // 16 * geo.dim)
        _prefetch(bins, rows, is_early, 2 * geo.dim)
    recent = (page_row(pages, head, (end - 1) * BLOCK, kv_len, geo) // STRETCH).to(tl.int64)
    await_inputs()

    if bucket == 0 and part == 0:
        for start in tl.range(0, count - scored, LANES, num_stages=1):
            forced = start + tl.arange(0, LANES)
            blocks = forced + tl.where(forced < sink, 0, scored)
            at = _cached_at(blocks, blocks < count, pages, geo.page_size // BLOCK)
            tl.store(chosen + wanted + forced, at, blocks < count)
    if first == stop:
        return

    for first_head in range(0, geo.group, HEADS):
        members = first_head + tl.arange(0, HEADS)
        real = members < geo.group
        group = q + (q_row + members) * geo.dim, real
        probe = load_probe(group, bins, recent, scale, BITS, TILE, geo.dim)
        targets = masses + members[None, :] * BUCKET + tl.arange(0, BLOCKS)[:, None]
        for turn in range(part, turns, parts):
            stretch = turn * buckets + bucket
            row = (page_row(pages, head, stretch * STRETCH, kv_len, geo) // STRETCH).to(tl.int64)
            weighed = block_masses(probe, words, bins, row, BLOCK, STRETCH, BITS, TILE, geo.dim)
            blocks = stretch * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            weighed = tl.where((blocks >= sink) & (blocks < end), weighed, float("-inf"))
            tl.store(targets + turn * BLOCKS, weighed, real[None, :])

    tl.debug_barrier()
    if parts > 1:  # noqa: SIM102  # Triton's `and` would evaluate both sides
        if not arrives_last(arrivals + own, parts):
            return
    scores = _shares(masses, tl.arange(0, BUCKET) < turns * BLOCKS, RANKED, geo.group)
    within = tl.arange(0, BLOCKS)[None, :]
    blocks = (leaders[:, None] + within).reshape(BUCKET)
    picked = _highest(scores, (blocks >= sink) & (blocks < end), stop - first)
    listed = chosen + first + tl.cumsum(picked.to(tl.int32), 0) - 1
    tl.store(listed, (places[:, None] + within).reshape(BUCKET), picked)


@triton.jit
def _prefetch(tensor: tl.tensor, rows: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Start these rows of 16-bit values on their way to L2."""
    if cuda_capability_geq(9, 0) and WIDTH % 8 == 0:
        code: tl.constexpr = (
            "{.reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; "
            f"@p cp.async.bulk.prefetch.L2.global [$1], {2 * WIDTH};}}"
        )
        operands = [tensor + rows * WIDTH, wanted.to(tl.int32)]
        tl.inline_asm_elementwise(code, "=r,l,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def _shares(
    masses: tl.tensor, is_weighed: tl.tensor, AT_ONCE: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """[BUCKET], the sum of the softmaxes of masses [GROUP, BUCKET]."""
    BUCKET: tl.constexpr = is_weighed.shape[0]
    scores = tl.zeros([BUCKET], tl.float32)
    for first in tl.range(0, GROUP, AT_ONCE, num_stages=1):
        loaded = ()
        for member in tl.static_range(AT_ONCE):
            places = masses + (first + member) * BUCKET + tl.arange(0, BUCKET)
            # Past L1: other programs of the same launch may have written these.
            loaded += (tl.load(places, is_weighed, float("-inf"), cache_modifier=".cg"),)
        for member in tl.static_range(AT_ONCE):
            logs = loaded[member].to(tl.float32)
            weights = tl.exp2(logs - tl.max(logs, 0))
            scores += weights * (1 / tl.sum(weights, 0))
    return scores


@triton.jit
def _dealt_before(
    bucket: tl.tensor, buckets: tl.tensor, begin: tl.tensor, end: tl.tensor, DEALT: tl.constexpr
) -> tl.tensor:
    """How many of the blocks from `begin` to `end` go to earlier buckets, in int64."""
    deal, earlier = DEALT * buckets, DEALT * bucket
    whole = (end // deal - begin // deal) * earlier
    return (whole + tl.minimum(end % deal, earlier) - tl.minimum(begin % deal, earlier)).to(
        tl.int64
    )


@triton.jit
def _highest(scores: tl.tensor, is_scored: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Marks so many of the scored blocks."""
    BUCKET: tl.constexpr = scores.shape[0]
    # A score's last bits give way to the block's place, so no two tie and the earlier wins.
    ranks = scores.to(tl.int32, bitcast=True) & (2**31 - BUCKET) | (
        BUCKET - 1 - tl.arange(0, BUCKET)
    )
    ranks = tl.where(is_scored, ranks, -1)
    low, high = tl.min(ranks & (2**31 - 1), 0), tl.max(ranks, 0)
    low, _ = threshold_of(ranks, wanted, low, high, tl.sum(is_scored.to(tl.int32), 0))
    return (ranks >= low) & (wanted > 0)


@triton.jit
def _cached_at(
    blocks: tl.tensor, real: tl.tensor, pages: tl.tensor, PER_PAGE: tl.constexpr
) -> tl.tensor:
    blocks = blocks.to(tl.uint32)  # which divide by shifting
    return tl.load(pages + blocks // PER_PAGE, real) * PER_PAGE + blocks % PER_PAGE
