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
from ..attention.cache import Geometry, find_owner, page_row
from ..launch import LOG2_E, arrivals_on, arrives_last, await_inputs, card_of, ceil_div, launch
from .blocks import channel_tile, count_of, threshold_of
from .estimate import MOST_HEADS, STAGES, block_masses, load_probe, mass_dtype, padded_group

LANE_REGISTERS = 2048  # of a multiprocessor; they bound the warps that it runs at once
MOST_PARTS = tl.constexpr(8)  # programs that weigh one bucket
LANES = tl.constexpr(32)
SCANNED = tl.constexpr(128)  # sequences at once; a wider scan costs every program microseconds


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
    width, tile = kv.table.shape[1] * geo.page_size // block_size, channel_tile(geo.dim)
    warps, registers = ceil_div(copy.stretch, 128), 128 if tile <= 128 else 255
    wave = card.multiprocessors * (LANE_REGISTERS // registers) // warps
    buckets = batch * geo.kv_heads * ceil_div(width, layout.BUCKET_BLOCKS)
    masses = q.new_empty(buckets, geo.group, layout.BUCKET_BLOCKS, dtype=mass_dtype(q))
    blocks = kept.new_empty(batch, geo.kv_heads, width)
    launch(
        _top_of_bucket, (ceil_div(buckets, wave) * wave,), card,
        q, copy.words, copy.bins, masses, arrivals_on(q.device), blocks, width,
        kv.table, kv.table.stride(0), queries.first_rows, queries.request_slots, queries.kv_lens,
        batch, kept, sink_blocks, local_blocks, scale * LOG2_E.value, wave,
        BLOCK=block_size, STRETCH=copy.stretch, BITS=copy.bits, BUCKET=layout.BUCKET_BLOCKS,
        HEADS=min(padded_group(geo), MOST_HEADS), TILE=tile,
        RANKED=max(n for n in range(1, 9) if geo.group % n == 0), geo=geo,
        num_warps=warps, num_stages=STAGES, maxnreg=registers,
    )  # fmt: skip
    return Selection(blocks, kept, block_size)


@triton.jit
def _extent(
    kv_len: tl.tensor, sink: tl.tensor, local: tl.tensor, BLOCK: tl.constexpr, BUCKET: tl.constexpr
) -> tl.tuple:
    """A row's blocks, one past the last that is scored (or `sink`), and a KV head's buckets."""
    count = tl.cdiv(kv_len, BLOCK)
    end = tl.maximum(count - local, sink)
    return count, end, tl.where(count > 0, tl.cdiv(tl.where(end > sink, end, 1), BUCKET), 0)


@triton.jit
def _bucket_counts(
    rows: tl.tuple, start: tl.tensor, BLOCK: tl.constexpr, BUCKET: tl.constexpr
) -> tl.tensor:
    """[SCANNED], of one KV head in each sequence from `start` on."""
    kv_lens, batch, sink, local = rows
    entries = start + tl.arange(0, SCANNED)
    lengths = tl.load(kv_lens + entries, entries < batch, other=0)
    return _extent(lengths, sink, local, BLOCK, BUCKET)[2]


@triton.jit
def _find_work(
    rows: tl.tuple, wave: tl.tensor, BLOCK: tl.constexpr, BUCKET: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    """This program's sequence, its bucket's number there and in the batch, its part, and the parts.

    Buckets are numbered with no gaps, since idle programs between them would leave some of the
    card's schedulers with all the work. Those of the last wave are split, so that they fill it.
    """
    total = 0
    for start in tl.range(0, rows[1], SCANNED, num_stages=1):
        total += tl.sum(_bucket_counts(rows, start, BLOCK, BUCKET), 0) * HEADS
    program, whole = tl.program_id(0), total // wave * wave
    parts = tl.minimum(wave // tl.maximum(total - whole, 1), MOST_PARTS)
    parts = tl.where(program < whole, 1, parts)
    number = whole + (program - whole) // parts

    sequence, before, seen = 0, 0, 0
    for start in tl.range(0, rows[1], SCANNED, num_stages=1):
        sizes = _bucket_counts(rows, start, BLOCK, BUCKET) * HEADS
        earlier, theirs = find_owner(sizes, number - seen)
        sequence, before, seen = sequence + earlier, before + theirs, seen + tl.sum(sizes, 0)
    return sequence, number - before, number, (program - whole) % parts, parts


@triton.jit(do_not_specialize=["width", "table_stride", "batch", "sink", "local", "wave"])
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
    batch: tl.tensor,
    kept: tl.tensor,
    sink: tl.tensor,
    local: tl.tensor,
    scale: tl.tensor,
    wave: tl.tensor,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    BITS: tl.constexpr,
    BUCKET: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    RANKED: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    """Of the programs that weigh a bucket, the last to finish ranks it.

    The list has each bucket's choice in turn, and then the sink and local blocks.
    """
    BLOCKS: tl.constexpr = STRETCH // BLOCK
    PER_PAGE: tl.constexpr = geo.page_size // BLOCK
    rows = kv_lens, batch, sink, local
    sequence, place, number, part, parts = _find_work(rows, wave, BLOCK, BUCKET, geo.kv_heads)
    if sequence >= batch:
        await_inputs()  # or a batch of padding would end before the kernel that came before it
        return
    bucket, head = place // geo.kv_heads, place % geo.kv_heads
    kv_len = tl.load(kv_lens + sequence)
    count, end, buckets = _extent(kv_len, sink, local, BLOCK, BUCKET)
    scored = end - sink
    wanted = tl.load(kept + sequence) - (count - scored)
    # In proportion to the blocks that were dealt, so that no bucket is asked for too many.
    first = _dealt_before(bucket, buckets, sink, end, BLOCKS) * wanted // tl.maximum(scored, 1)
    stop = _dealt_before(bucket + 1, buckets, sink, end, BLOCKS) * wanted // tl.maximum(scored, 1)
    first, stop = first.to(tl.int32), stop.to(tl.int32)

    pages = table + tl.load(request_slots + sequence) * table_stride
    q_row = (tl.load(first_rows + sequence) * geo.kv_heads + head).to(tl.int64) * geo.group
    chosen += (sequence * geo.kv_heads + head).to(tl.int64) * width
    masses += number.to(tl.int64) * geo.group * BUCKET
    leaders = (tl.arange(0, BUCKET // BLOCKS) * buckets + bucket) * BLOCKS  # of its stretches
    places = _cached_at(leaders, leaders < tl.minimum(end, count), pages, PER_PAGE)
    recent = (page_row(pages, head, (end - 1) * BLOCK, kv_len, geo) // STRETCH).to(tl.int64)
    await_inputs()
    if bucket == 0 and part == 0:
        for start in tl.range(0, count - scored, LANES, num_stages=1):
            forced = start + tl.arange(0, LANES)
            own = forced + tl.where(forced < sink, 0, scored)
            at = _cached_at(own, own < count, pages, PER_PAGE)
            tl.store(chosen + wanted + forced, at, own < count)
    if first == stop:
        return

    turns = tl.cdiv(tl.cdiv(end, BLOCKS) - bucket, buckets)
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
            # Kept in L2 for the ranking, while the codes stream past.
            tl.store(targets + turn * BLOCKS, weighed, real[None, :], eviction_policy="evict_last")

    tl.debug_barrier()  # a thread ranks what others stored
    if parts > 1:  # noqa: SIM102  # Triton's `and` would evaluate both sides
        if not arrives_last(arrivals + number % wave, parts):
            return
    scores = _shares(masses, tl.arange(0, BUCKET) < turns * BLOCKS, RANKED, geo.group)
    within = tl.arange(0, BLOCKS)[None, :]
    blocks = (leaders[:, None] + within).reshape(BUCKET)
    picked = _highest(scores, (blocks >= sink) & (blocks < end), stop - first)
    listed = chosen + first + tl.cumsum(picked.to(tl.int32), 0) - 1
    tl.store(listed, (places[:, None] + within).reshape(BUCKET), picked)
    _discard(masses, geo.group * BUCKET * masses.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _discard(scratch: tl.tensor, BYTES: tl.constexpr) -> None:
    """Drop it from L2, which would otherwise write it to memory."""
    LINE: tl.constexpr = 128
    if cuda_capability_geq(8, 0) and BYTES % LINE == 0:
        code: tl.constexpr = f"discard.global.L2 [$1], {LINE}; mov.b32 $0, 0;"
        for first in tl.static_range(0, BYTES, LINE * LANES):
            lines = tl.minimum(first + tl.arange(0, LANES) * LINE, BYTES - LINE)
            starts = scratch.to(tl.pointer_type(tl.int8)) + lines
            tl.inline_asm_elementwise(code, "=r,l", [starts], tl.int32, is_pure=False, pack=1)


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
    in_part = tl.minimum(end % deal, earlier) - tl.minimum(begin % deal, earlier)
    return ((end // deal - begin // deal) * earlier + in_part).to(tl.int64)


@triton.jit
def _highest(scores: tl.tensor, is_scored: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Marks so many of the scored blocks."""
    BUCKET: tl.constexpr = scores.shape[0]
    # A score's last bits give way to the block's place, so no two tie and the earlier wins.
    ranks = scores.to(tl.int32, bitcast=True) & (2**31 - BUCKET)
    ranks |= BUCKET - 1 - tl.arange(0, BUCKET)
    ranks = tl.where(is_scored, ranks, -1)
    low, high = tl.min(ranks & (2**31 - 1), 0), tl.max(ranks, 0)
    low, _ = threshold_of(ranks, wanted, low, high, count_of(is_scored))
    return (ranks >= low) & (wanted > 0)


@triton.jit
def _cached_at(
    blocks: tl.tensor, real: tl.tensor, pages: tl.tensor, PER_PAGE: tl.constexpr
) -> tl.tensor:
    blocks = blocks.to(tl.uint32)  # which divide by shifting
    return tl.load(pages + blocks // PER_PAGE, real) * PER_PAGE + blocks % PER_PAGE
