"""The share of a row's attention that the low-bit copy of the keys predicts for each block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import LEAST_GROUP, KeyCodes, PagedKV, Queries
from ..attention.cache import FLOOR, Geometry, block_rows, load_cached, load_operand, page_row
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, dot, launch
from .blocks import channel_tile
from .estimate import (
    MOST_HEADS,
    STAGES,
    block_masses,
    fast_log2,
    load_probe,
    mass_dtype,
    padded_group,
)

WARPS_PER_SM = 32
MOST_SHARES = 256  # of one row and KV head
LEAST_HEADS = tl.constexpr(LEAST_GROUP)  # in float16, one load
SCORED_BLOCKS = 256  # by a program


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
    batch, heads = len(queries), padded_group(geo)
    width = kv.table.shape[1] * geo.page_size // block_size
    warps = ceil_div(copy.stretch, 128)
    programs = card.multiprocessors * WARPS_PER_SM // warps
    slices = geo.kv_heads * ceil_div(heads, MOST_HEADS)
    shares = max(2, min(MOST_SHARES, programs // (batch * slices)))
    masses = (  # of each block, and of all that a program saw
        q.new_empty(batch, geo.kv_heads, width, heads, dtype=mass_dtype(q)),
        q.new_empty(batch, geo.kv_heads, heads, shares, dtype=torch.float32),
    )
    launch(
        _weigh_blocks, (shares, slices, batch), card,
        q, kv.k, kv.k_scales, copy.words, copy.bins, sinks, *masses,
        kv.table, kv.table.stride(0), width,
        queries.first_rows, queries.request_slots, queries.kv_lens, sink_blocks, local_blocks,
        scale * LOG2_E.value, BLOCK=block_size, STRETCH=copy.stretch, BITS=copy.bits,
        HEADS=min(heads, MOST_HEADS), ALL_HEADS=heads, TILE=channel_tile(geo.dim), geo=geo,
        num_warps=warps, num_stages=STAGES,
    )  # fmt: skip
    scores = q.new_empty(batch, geo.kv_heads, width, dtype=torch.float32)
    launch(
        _sum_shares, (ceil_div(width, SCORED_BLOCKS), geo.kv_heads, batch), card,
        *masses, scores, queries.kv_lens, width, shares, local_blocks,
        BLOCK=block_size, GROUP=geo.group, HEADS=heads, BLOCKS=SCORED_BLOCKS, num_warps=1,
    )  # fmt: skip
    return scores


@triton.jit
def _accumulate(running: tl.tuple, logs: tl.tensor) -> tl.tuple:
    """Add 2 ** logs to a sum that is kept as its peak, and its ratio to 2 ** peak."""
    peak, total = running
    new_peak = tl.maximum(peak, logs)
    return new_peak, total * tl.exp2(peak - new_peak) + tl.exp2(logs - new_peak)


@triton.jit
def _log_total(running: tl.tuple) -> tl.tensor:
    """[HEADS], of such sums [ROWS, HEADS]."""
    logs = running[0] + fast_log2(running[1])
    peak = tl.max(logs, 0)
    return peak + fast_log2(tl.sum(tl.exp2(logs - peak[None, :]), 0))


@triton.jit
def _empty_sum(ROWS: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    return tl.full([ROWS, HEADS], FLOOR, tl.float32), tl.full([ROWS, HEADS], 1.0, tl.float32)


@triton.jit(do_not_specialize=["table_stride", "width", "sink", "local"])
def _weigh_blocks(
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    words: tl.tensor,
    bins: tl.tensor,
    sinks: tl.tensor,
    of_blocks: tl.tensor,
    of_shares: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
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
    BLOCKS: tl.constexpr = STRETCH // BLOCK
    SLICES: tl.constexpr = ALL_HEADS // HEADS
    share, head, sequence = tl.program_id(0), tl.program_id(1) // SLICES, tl.program_id(2)
    shares = tl.num_programs(0)
    kv_len = tl.load(kv_lens + sequence)
    scored = tl.cdiv(kv_len, BLOCK) - local  # one past the last block that is not local
    pages = table + tl.load(request_slots + sequence) * table_stride
    members = tl.program_id(1) % SLICES * HEADS + tl.arange(0, HEADS)
    q_rows = (tl.load(first_rows + sequence) * geo.kv_heads + head) * geo.group + members
    q_starts, real = q + q_rows.to(tl.int64) * geo.dim, members < geo.group
    line = (sequence * geo.kv_heads + head).to(tl.int64)
    of_blocks += line * width * ALL_HEADS
    latest = (page_row(pages, head, tl.maximum(scored - 1, 0) * BLOCK, kv_len, geo) // STRETCH).to(
        tl.int64
    )
    await_inputs()

    probe = load_probe((q_starts, real), bins, latest, scale, BITS, TILE, geo.dim)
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
        whole = _log_total(exact)
        if sinks is not None:
            own = tl.load(sinks + head * geo.group + members, real, other=0.0).to(tl.float32)
            peak, total = _accumulate((whole, 1.0), own * LOG2_E)
            whole = peak + fast_log2(total)
        typical_logits = probe[0]
        whole -= typical_logits
    else:
        running = _empty_sum(BLOCKS, HEADS)
        for stretch in range(share - 1, tl.cdiv(scored, BLOCKS), shares - 1):
            row = (page_row(pages, head, stretch * STRETCH, kv_len, geo) // STRETCH).to(tl.int64)
            logs = block_masses(probe, words, bins, row, BLOCK, STRETCH, BITS, TILE, geo.dim)
            blocks = stretch * BLOCKS + tl.arange(0, BLOCKS)[:, None]
            tl.store(of_blocks + blocks * ALL_HEADS + members[None, :], logs)
            running = _accumulate(
                running, tl.where((blocks >= sink) & (blocks < scored), logs, FLOOR)
            )
        whole = _log_total(running)
    tl.store(of_shares + (line * ALL_HEADS + members) * shares + share, whole)


@triton.jit(do_not_specialize=["width", "shares", "local"])
def _sum_shares(
    of_blocks: tl.tensor,
    of_shares: tl.tensor,
    scores: tl.tensor,
    kv_lens: tl.tensor,
    width: tl.tensor,
    shares: tl.tensor,
    local: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    line = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    scored = tl.cdiv(tl.load(kv_lens + tl.program_id(2)), BLOCK) - local
    blocks = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    await_inputs()
    if tl.program_id(0) * BLOCKS >= scored:
        return
    AT_ONCE: tl.constexpr = 32
    of_blocks += (line * width + blocks[:, None]) * HEADS
    of_shares += line * shares * HEADS
    total = tl.zeros([BLOCKS], tl.float32)
    for first in tl.range(0, GROUP, LEAST_HEADS, num_stages=1):
        members = first + tl.arange(0, LEAST_HEADS)[None, :]
        logs = tl.load(of_blocks + members, blocks[:, None] < scored, other=0.0)
        running = _empty_sum(AT_ONCE, LEAST_HEADS)
        for start in tl.range(0, shares, AT_ONCE, num_stages=1):
            parts = start + tl.arange(0, AT_ONCE)[:, None]
            part = tl.load(of_shares + members * shares + parts, parts < shares, other=FLOOR)
            running = _accumulate(running, part)
        whole = _log_total(running)[None, :]
        total += tl.sum(tl.exp2(logs - tl.where(members < GROUP, whole, float("inf"))), 1)
    tl.store(scores + line * width + blocks, total, blocks < scored)
