"""A low-bit copy of the keys, and the share of attention that it predicts for each block.

Over a stretch of tokens, each channel's range is cut into equal bins; a key's code is its bin. A
16-bit word holds one channel of consecutive tokens, first token lowest. Masked in place, a code is
a subnormal float16, which the matrix units take as it is: unpacking costs one AND, and the bins'
widths are folded into the query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ...layout import KeyCodes, PagedKV, Queries
from ..attention.cache import (
    FLOOR,
    Geometry,
    block_rows,
    load_cached,
    load_operand,
    load_rows,
    page_row,
)
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, dot, launch, power_of_two
from .blocks import channel_tile

WARPS_PER_SM = 48
STAGES = 3
MOST_SHARES = 256  # of one row and KV head
MOST_HEADS = 16  # in a program; a larger group is cut into slices
VOTE_BLOCKS = 256
ENCODED_CHANNELS = 128  # at once; more would spill
FLOAT16_MAX = tl.constexpr(65504.0)
SUBNORMAL = tl.constexpr(2.0**24)  # one over float16's least value


def encode_keys(
    k: Tensor,
    copy: KeyCodes,
    table: Tensor,
    request_slots: Tensor,
    stretches: Tensor,
    ends: Tensor,
    k_scales: Tensor | None = None,
) -> None:
    """Rebuild, in every layer, stretches[i] of request_slots[i] from its tokens below ends[i].

    k: [layers, pages, Hkv, page_size, D]; its FP8 scales and `copy` have layers too
    """
    layers, pages, kv_heads, page_size, dim = k.shape
    launch(
        _encode, (len(stretches), kv_heads, layers), card_of(k.device),
        k, k_scales, copy.words, copy.bins, table, table.stride(0),
        request_slots, stretches, ends, pages,
        PER_PAGE=page_size // copy.stretch, STRETCH=copy.stretch, BITS=copy.bits, DIM=dim,
        TILE=min(ENCODED_CHANNELS, channel_tile(dim)), num_warps=ceil_div(copy.stretch, 32),
    )  # fmt: skip


def score_codes(
    q: Tensor,
    kv: PagedKV,
    copy: KeyCodes,
    queries: Queries,
    scale: float,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each block's share of a query head's attention, summed over the heads of a KV head.

    The sink and local blocks enter the softmax with their true keys, the others with the copy's.

    q:       [T, Hq, D] contiguous
    sinks:   [Hq], the logits that attention takes; a head that attends to its own votes less
    returns: [B, Hkv, W] float32; undefined for the sink and local blocks, and past them
    """
    geo, card = Geometry.of(q, kv), card_of(q.device)
    batch, heads = len(queries), max(8, power_of_two(geo.group))
    width = kv.table.shape[1] * geo.page_size // block_size
    warps = ceil_div(copy.stretch, 128)
    programs = card.multiprocessors * WARPS_PER_SM // warps
    slices = geo.kv_heads * ceil_div(heads, MOST_HEADS)
    shares = max(2, min(MOST_SHARES, programs // (batch * slices)))
    # Base-2 log-sum-exps for each query head: of each block, and of all that a program saw.
    of_blocks = q.new_empty(batch, geo.kv_heads, width, heads, dtype=torch.float32)
    of_shares = q.new_empty(batch, geo.kv_heads, shares, heads, dtype=torch.float32)
    scores = q.new_empty(batch, geo.kv_heads, width, dtype=torch.float32)
    launch(
        _weigh_blocks, (shares, slices, batch), card,
        q, kv.k, kv.k_scales, copy.words, copy.bins, of_blocks, of_shares,
        kv.table, kv.table.shape[1],
        queries.first_rows, queries.request_slots, queries.kv_lens, sink_blocks, local_blocks,
        scale * LOG2_E.value, BLOCK=block_size, STRETCH=copy.stretch, BITS=copy.bits,
        HEADS=min(heads, MOST_HEADS), ALL_HEADS=heads, TILE=channel_tile(geo.dim), geo=geo,
        num_warps=warps, num_stages=STAGES,
    )  # fmt: skip
    splits = ceil_div(card.multiprocessors * 8, batch * geo.kv_heads)
    launch(
        _sum_shares, (min(splits, ceil_div(width, VOTE_BLOCKS)), geo.kv_heads, batch), card,
        of_blocks, of_shares, sinks, scores, queries.kv_lens, width, shares, local_blocks,
        BLOCK=block_size, GROUP=geo.group, HEADS=heads, SHARES=MOST_SHARES, BLOCKS=VOTE_BLOCKS,
        num_warps=max(4, min(16, heads // 4)),
    )  # fmt: skip
    return scores


@triton.jit
def _load_keys(
    stretch: tl.tuple, tokens: tl.tensor, first: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """From a cache tensor, its scales, a stretch's first row and its last token.

    Tokens past the last one repeat it, which leaves the ranges as they are.
    """
    rows = stretch[2] + tl.minimum(tokens, stretch[3])
    cached = stretch[0], stretch[1], rows, tl.full(tokens.shape, True, tl.int1)
    return load_cached(cached, DIM, first, TILE, DIM, tl.float32).to(tl.float32)


@triton.jit(do_not_specialize=["table_width", "pages"])
def _encode(
    k: tl.tensor,
    k_scales: tl.tensor,
    words: tl.tensor,
    bins: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    request_slots: tl.tensor,
    stretches: tl.tensor,
    ends: tl.tensor,
    pages: tl.tensor,
    PER_PAGE: tl.constexpr,
    STRETCH: tl.constexpr,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    FIELDS: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = STRETCH // FIELDS
    entry, head, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    await_inputs()
    stretch = tl.load(stretches + entry)
    page = tl.load(table + tl.load(request_slots + entry) * table_width + stretch // PER_PAGE)
    row = ((layer * pages + page) * tl.num_programs(1) + head) * PER_PAGE + stretch % PER_PAGE
    lines = tl.arange(0, WORDS)
    source = k, k_scales, row * STRETCH, tl.load(ends + entry) - stretch * STRETCH - 1

    for first in range(0, DIM, TILE):
        # A field of every word at a time, so that threads exchange nothing but the ranges.
        lows = _load_keys(source, lines * FIELDS, first, TILE, DIM)
        highs = lows
        for field in tl.static_range(1, FIELDS):
            keys = _load_keys(source, lines * FIELDS + field, first, TILE, DIM)
            lows, highs = tl.minimum(lows, keys), tl.maximum(highs, keys)
        low = tl.clamp(tl.min(lows, 0), -FLOAT16_MAX, FLOAT16_MAX)
        width = (tl.clamp(tl.max(highs, 0), -FLOAT16_MAX, FLOAT16_MAX) - low) / (1 << BITS)
        per_width = 1 / tl.maximum(width, 1e-30)
        packed = tl.zeros([WORDS, TILE], tl.int32)
        for field in tl.static_range(FIELDS):
            keys = _load_keys(source, lines * FIELDS + field, first, TILE, DIM)
            codes = tl.clamp((keys - low) * per_width, 0, (1 << BITS) - 1).to(tl.int32)
            packed |= codes << field * BITS
        channels = first + tl.arange(0, TILE)
        places = words + (row * WORDS + lines[:, None]) * DIM + channels
        tl.store(places, packed.to(tl.int16), channels < DIM)
        tl.store(bins + row * 2 * DIM + channels, width, channels < DIM)
        tl.store(bins + row * 2 * DIM + DIM + channels, low + width / 2, channels < DIM)


@triton.jit
def _log_sum(logs: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    peak = tl.max(logs, AXIS)
    return peak + tl.log2(tl.sum(tl.exp2(logs - tl.expand_dims(peak, AXIS)), AXIS))


@triton.jit
def _accumulate(running: tl.tuple, logs: tl.tensor) -> tl.tuple:
    """Add 2 ** logs to a sum that is kept as its peak, and its ratio to 2 ** peak."""
    peak, total = running
    new_peak = tl.maximum(peak, logs)
    return new_peak, total * tl.exp2(peak - new_peak) + tl.exp2(logs - new_peak)


@triton.jit
def _empty_sum(ROWS: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    return tl.full([ROWS, HEADS], FLOOR, tl.float32), tl.full([ROWS, HEADS], 1.0, tl.float32)


@triton.jit
def _field(words: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes at bit PLACE as float16, times their place value within their byte."""
    MASK: tl.constexpr = ((1 << BITS) - 1) << PLACE % 8
    if cuda_capability_geq(8, 0):
        # Two channels to an instruction; the compiler would take them one by one.
        code: tl.constexpr = f"shr.b32 $0, $1, {PLACE // 8 * 8}; and.b32 $0, $0, {MASK * 0x10001};"
        return tl.inline_asm_elementwise(code, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        return ((words >> PLACE // 8 * 8) & MASK).to(tl.float16, bitcast=True)


@triton.jit
def _fields(
    words: tl.tensor, PLACE: tl.constexpr, SPAN: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The fields in SPAN bits from PLACE on, one below the other. Joins keep them in registers."""
    if SPAN == BITS:
        return _field(words, PLACE, BITS)
    else:
        lower = _fields(words, PLACE, SPAN // 2, BITS)
        upper = _fields(words, PLACE + SPAN // 2, SPAN // 2, BITS)
        return tl.join(lower, upper).permute(2, 0, 1).reshape(2 * lower.shape[0], lower.shape[1])


@triton.jit
def _unit_queries(
    starts: tl.tensor,
    real: tl.tensor,
    largest: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    return (load_rows(starts, real, first, TILE, DIM) * (1 / largest)[:, None]).to(tl.float16)


@triton.jit(do_not_specialize=["table_width", "sink", "local"])
def _weigh_blocks(
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    words: tl.tensor,
    bins: tl.tensor,
    of_blocks: tl.tensor,
    of_shares: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_rows: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    sink: tl.tensor,
    local: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    BITS: tl.constexpr,
    HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    TILE: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    FIELDS: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = STRETCH // FIELDS
    BLOCKS: tl.constexpr = STRETCH // BLOCK
    SLICES: tl.constexpr = ALL_HEADS // HEADS
    share, head, sequence = tl.program_id(0), tl.program_id(1) // SLICES, tl.program_id(2)
    shares = tl.num_programs(0)
    kv_len = tl.load(kv_lens + sequence)
    scored = tl.cdiv(kv_len, BLOCK) - local  # one past the last block that is not local
    pages = table + tl.load(request_slots + sequence) * table_width
    members = tl.program_id(1) % SLICES * HEADS + tl.arange(0, HEADS)
    q_rows = (tl.load(first_rows + sequence) * geo.kv_heads + head) * geo.group + members
    q_starts, real = q + q_rows.to(tl.int64) * geo.dim, members < geo.group
    line = (sequence * geo.kv_heads + head).to(tl.int64)
    of_blocks += line * table_width * (geo.page_size // BLOCK) * ALL_HEADS
    await_inputs()

    if share == 0:
        sink_end = tl.minimum(sink * BLOCK, kv_len)
        skipped = tl.maximum(scored * BLOCK - sink_end, 0)
        exact = _empty_sum(16, HEADS)
        for start in tl.range(0, kv_len - skipped, 16, num_stages=1):
            tokens = start + tl.arange(0, 16)
            tokens += tl.where(tokens < sink_end, 0, skipped)
            rows = block_rows(pages, head, tokens, kv_len, geo.page_size, geo)
            cached = k, k_scales, rows, tokens < kv_len
            logits = tl.zeros([16, HEADS], tl.float32)
            for first in tl.range(0, geo.dim, TILE, num_stages=1):
                operand = load_operand(q_starts, real, first, TILE, geo)
                keys = load_cached(cached, geo.dim, first, TILE, geo.dim, operand.dtype)
                logits = dot(keys, tl.trans(operand), logits)
            exact = _accumulate(exact, tl.where((tokens < kv_len)[:, None], logits * scale, FLOOR))
        log_sum = _log_sum(exact[0] + tl.log2(exact[1]), 0)
    else:
        # Scaled to at most 1, so that its product with a bin's width fits in float16.
        largest = tl.full([HEADS], 1e-30, tl.float32)
        for first in range(0, geo.dim, TILE):
            group = load_rows(q_starts, real, first, TILE, geo.dim).to(tl.float32)
            largest = tl.maximum(largest, tl.max(tl.abs(group), 1))
        unit = _unit_queries(q_starts, real, largest, 0, TILE, geo.dim)
        gain = largest * scale
        field_gain = SUBNORMAL / (1 << (tl.arange(0, FIELDS) * BITS % 8)).to(tl.float32)
        gains = field_gain[:, None, None] * gain[None, None, :]
        every = tl.full([WORDS], True, tl.int1)
        running = _empty_sum(BLOCKS, HEADS)
        for stretch in range(share - 1, tl.cdiv(scored, BLOCKS), shares - 1):
            row = (page_row(pages, head, stretch * STRETCH, kv_len, geo) // STRETCH).to(tl.int64)
            starts = words + (row * WORDS + tl.arange(0, WORDS)) * geo.dim
            products = tl.zeros([STRETCH, HEADS], tl.float32)
            offset = tl.zeros([BLOCKS, HEADS], tl.float32)
            for first in range(0, geo.dim, TILE):
                part = unit
                if geo.dim > TILE:
                    part = _unit_queries(q_starts, real, largest, first, TILE, geo.dim)
                codes = _fields(load_rows(starts, every, first, TILE, geo.dim), 0, 16, BITS)
                channels = first + tl.arange(0, TILE)[None, :]
                own_bins = bins + row * 2 * geo.dim + channels
                width = tl.load(own_bins, channels < geo.dim, other=0.0)
                centre = tl.load(own_bins + geo.dim, channels < geo.dim, other=0.0)
                products = tl.dot(codes, tl.trans(part * width), products)
                offset = tl.dot(tl.broadcast_to(centre, BLOCKS, TILE), tl.trans(part), offset)
            by_field = products.reshape(FIELDS, WORDS, HEADS) * gains
            logs = _log_sum(by_field.permute(1, 0, 2).reshape(BLOCKS, BLOCK, HEADS), 1)
            logs += offset * gain[None, :]
            blocks = stretch * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            tl.store(of_blocks + blocks * ALL_HEADS + members[None, :], logs)
            running = _accumulate(
                running, tl.where((blocks >= sink) & (blocks < scored), logs, FLOOR)
            )
        log_sum = _log_sum(running[0] + tl.log2(running[1]), 0)
    tl.store(of_shares + (line * shares + share) * ALL_HEADS + members, log_sum)


@triton.jit(do_not_specialize=["width", "shares", "local"])
def _sum_shares(
    of_blocks: tl.tensor,
    of_shares: tl.tensor,
    sinks: tl.tensor,
    scores: tl.tensor,
    kv_lens: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    local: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    SHARES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    line = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    scored = tl.cdiv(tl.load(kv_lens + tl.program_id(2)), BLOCK) - local
    parts, members = tl.arange(0, SHARES)[:, None], tl.arange(0, HEADS)[None, :]
    await_inputs()
    partial = tl.load(of_shares + (line * shares + parts) * HEADS + members, parts < shares, FLOOR)
    whole = _log_sum(partial, 0)[None, :]
    if sinks is not None:
        logits = tl.load(sinks + tl.program_id(1) * GROUP + members, members < GROUP, other=0.0)
        peak, total = _accumulate((whole, 1.0), logits.to(tl.float32) * LOG2_E)
        whole = peak + tl.log2(total)
    for start in range(tl.program_id(0) * BLOCKS, scored, tl.num_programs(0) * BLOCKS):
        blocks = start + tl.arange(0, BLOCKS)
        valid = blocks < scored
        places = of_blocks + (line * width + blocks[:, None]) * HEADS + members
        logs = tl.load(places, valid[:, None], other=FLOOR)
        votes = tl.where(members < GROUP, tl.exp2(logs - whole), 0.0)
        tl.store(scores + line * width + blocks, tl.sum(votes, 1), valid)
