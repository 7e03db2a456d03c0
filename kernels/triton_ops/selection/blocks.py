"""Choosing the blocks that a sparse step reads: summaries, scores and top-k.

The summary and the score are those of Rectified Sparse Attention (Sun et al., 2025).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import PagedKV, Queries, Selection
from ..attention.cache import load_cached, load_rows
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two

LOWEST = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
SCORE_TILE_ELEMENTS = 2048
SCORE_PROGRAMS_PER_SM = 16
USUAL_BLOCKS = 16_384  # one compiled top-k serves every context of up to this many blocks
LISTED_BLOCKS = tl.constexpr(1024)  # that a program of the top-k compacts at once


def channel_tile(dim: int) -> int:
    """The channels that a program holds at once. A latent row is taken in several tiles."""
    return max(16, power_of_two(dim)) if dim <= 256 else 64


def summarize_blocks(
    k: Tensor,
    bounds: Tensor,
    table: Tensor,
    request_slots: Tensor,
    blocks: Tensor,
    k_scales: Tensor | None = None,
) -> None:
    """Rebuild, in every layer, the summaries of whole blocks: blocks[i] of request_slots[i].

    k:      [layers, pages, Hkv, page_size, D]; FP8 codes if there are `k_scales`
    bounds: [layers, pages, Hkv, blocks in a page, 2 * D], each channel's minimum, then maximum
    """
    layers, pages, kv_heads, page_size, dim = k.shape
    per_page = bounds.shape[3]
    launch(
        _summarize, (len(blocks), kv_heads, layers), card_of(k.device),
        k, k_scales, bounds, table, table.stride(0), request_slots, blocks, pages,
        PER_PAGE=per_page, BLOCK=page_size // per_page, DIM=dim, TILE=channel_tile(dim),
        num_warps=1,
    )  # fmt: skip


def score_blocks(q: Tensor, kv: PagedKV, bounds: Tensor, queries: Queries) -> Tensor:
    """Bound from above the product of a group's mean query with any key of each block.

    q:       [T, Hq, D] contiguous
    bounds:  [pages, Hkv, blocks in a page, 2 * D]
    returns: [B, Hkv, W] float32; undefined from a sequence's last block on, which has no summary
    """
    _, kv_heads, per_page, _ = bounds.shape
    card, dim, group = card_of(q.device), q.shape[2], q.shape[1] // kv_heads
    scores = q.new_empty(len(queries), kv_heads, kv.table.shape[1] * per_page, dtype=torch.float32)
    programs = card.multiprocessors * SCORE_PROGRAMS_PER_SM
    rows = SCORE_TILE_ELEMENTS // power_of_two(dim)
    launch(
        _score, (ceil_div(programs, len(queries) * kv_heads), kv_heads, len(queries)), card,
        q, bounds, scores, kv.table, kv.table.stride(0), scores.shape[2],
        queries.first_rows, queries.request_slots, queries.kv_lens,
        PER_PAGE=per_page, BLOCK=kv.page_size // per_page, DIM=dim, TILE=power_of_two(dim),
        GROUP=group, GROUP_TILE=min(power_of_two(group), 2 * rows),
        BLOCKS=rows, num_warps=2,
    )  # fmt: skip
    return scores


def top_blocks(
    scores: Tensor,
    kv: PagedKV,
    queries: Queries,
    kept: Tensor,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
) -> Selection:
    """Pick kept[b] blocks for each head: the first and last few, then the highest scores.

    scores: [B, Hkv, W] float32; ties go to the earlier block
    kept:   [B] int32, enough for the sink and local blocks; at least one block is local
    """
    (batch, kv_heads, width), card = scores.shape, card_of(scores.device)
    parts = min(card.multiprocessors // (batch * kv_heads), ceil_div(width, LISTED_BLOCKS.value))
    widest = max(USUAL_BLOCKS, power_of_two(width))
    blocks = torch.empty_like(scores, dtype=torch.int32)
    launch(
        _top, (batch, kv_heads, max(parts, 1)), card,
        scores, blocks, kv.table, kv.table.stride(0), width,
        queries.request_slots, queries.kv_lens, kept, sink_blocks, local_blocks,
        PER_PAGE=kv.page_size // block_size, BLOCK=block_size,
        SIZES=(widest // 512).bit_length(), num_warps=8 if widest == USUAL_BLOCKS else 16,
        maxnreg=128,
    )  # fmt: skip
    return Selection(blocks, kept, block_size)


@triton.jit(do_not_specialize=["table_width", "pages"])
def _summarize(
    k: tl.tensor,
    k_scales: tl.tensor,
    bounds: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    request_slots: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    PER_PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    entry, head, layer = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    await_inputs()
    block = tl.load(blocks + entry)
    page = tl.load(table + tl.load(request_slots + entry) * table_width + block // PER_PAGE)
    row = ((layer * pages + page) * tl.num_programs(1) + head) * PER_PAGE + block % PER_PAGE
    cached = k, k_scales, row * BLOCK + tl.arange(0, BLOCK), tl.full([BLOCK], True, tl.int1)
    for first in range(0, DIM, TILE):
        keys = load_cached(cached, DIM, first, TILE, DIM, tl.float32)
        channels = first + tl.arange(0, TILE)
        tl.store(bounds + row * 2 * DIM + channels, tl.min(keys, 0), channels < DIM)
        tl.store(bounds + row * 2 * DIM + DIM + channels, tl.max(keys, 0), channels < DIM)


@triton.jit(do_not_specialize=["table_stride", "width"])
def _score(
    q: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    first_rows: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    PER_PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    head, sequence, kv_heads = tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    summarized = tl.cdiv(tl.load(kv_lens + sequence), BLOCK) - 1
    pages = table + tl.load(request_slots + sequence) * table_stride
    members = tl.arange(0, GROUP_TILE)
    q_rows = (tl.load(first_rows + sequence).to(tl.int64) * kv_heads + head) * GROUP + members
    scores += (sequence * kv_heads + head).to(tl.int64) * width
    await_inputs()
    mean = tl.zeros([1, TILE], tl.float32)
    for first in range(0, GROUP, GROUP_TILE):
        group = load_rows(q + (q_rows + first) * DIM, first + members < GROUP, 0, TILE, DIM)
        mean += tl.sum(group.to(tl.float32), 0)[None, :] / GROUP
    falling, rising = tl.minimum(mean, 0.0), tl.maximum(mean, 0.0)

    for start in range(tl.program_id(0) * BLOCKS, summarized, tl.num_programs(0) * BLOCKS):
        blocks = start + tl.arange(0, BLOCKS)
        valid = blocks < summarized
        page = tl.load(pages + blocks // PER_PAGE, valid, other=0).to(tl.int64)
        starts = bounds + ((page * kv_heads + head) * PER_PAGE + blocks % PER_PAGE) * 2 * DIM
        low = load_rows(starts, valid, 0, TILE, DIM).to(tl.float32)
        high = load_rows(starts + DIM, valid, 0, TILE, DIM).to(tl.float32)
        tl.store(scores + blocks, tl.sum(low * falling + high * rising, 1), valid)


@triton.jit(do_not_specialize=["table_stride", "width", "sink", "local"])
def _top(
    scores: tl.tensor,
    chosen: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    width: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    kept: tl.tensor,
    sink: tl.tensor,
    local: tl.tensor,
    PER_PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    line = (sequence * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * width
    count = tl.cdiv(tl.load(kv_lens + sequence), BLOCK)
    wanted = tl.load(kept + sequence)
    pages = table + tl.load(request_slots + sequence) * table_stride
    await_inputs()
    # The scores sit in registers, so each length takes the branch of the narrowest tile.
    for size in tl.static_range(SIZES):
        if (count <= 512 << size) & (count > (256 << size if size > 0 else 0)):
            _top_of_tile(
                scores + line, chosen + line, pages, (count, sink, local), wanted,
                PER_PAGE, 512 << size,
            )  # fmt: skip


@triton.jit
def sortable(scores: tl.tensor) -> tl.tensor:
    """Integers above LOWEST that sort as the floats do."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & HIGHEST), bits)


@triton.jit
def middle_of(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean, rounded up, with no overflow."""
    return (low | high) - ((low ^ high) >> 1)


@triton.jit
def _load_ranks(scores: tl.tensor, blocks: tl.tensor, extent: tl.tuple) -> tl.tuple:
    """The blocks' ranks, and which came from scores. Sink and local blocks outrank those."""
    count, sink, local = extent
    scored = (blocks >= sink) & (blocks < count - local)
    ranks = sortable(tl.load(scores + blocks, scored, other=0.0))
    return tl.where(scored, ranks, tl.where(blocks < count, HIGHEST, LOWEST)), scored


@triton.jit
def count_of(marks: tl.tensor) -> tl.tensor:
    return tl.sum(marks.to(tl.int32), 0)


@triton.jit
def threshold_of(
    ranks: tl.tensor, wanted: tl.tensor, low: tl.tensor, high: tl.tensor, reaching: tl.tensor
) -> tl.tuple:
    """The highest from `low` to `high` that `wanted` ranks reach, and how many do.

    reaching: those that reach `low`. A threshold that exactly `wanted` reach ends the bisection.
    """
    while (low < high) & (reaching != wanted):
        middle = middle_of(low, high)
        at_middle = count_of(ranks >= middle)
        enough = at_middle >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
        reaching = tl.where(enough, at_middle, reaching)
    return low, reaching


@triton.jit
def _top_of_tile(
    scores: tl.tensor,
    chosen: tl.tensor,
    pages: tl.tensor,
    extent: tl.tuple,
    wanted: tl.tensor,
    PER_PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each of a head's programs finds the threshold for itself, and lists one part of the row."""
    STEP: tl.constexpr = min(WIDTH, LISTED_BLOCKS)
    count, blocks = extent[0], tl.arange(0, WIDTH)
    part = tl.cdiv(count, STEP * tl.num_programs(2)) * STEP
    first = tl.program_id(2) * part
    if first < count:
        ranks, scored = _load_ranks(scores, blocks, extent)
        low = tl.min(tl.where(scored, ranks, HIGHEST), 0)
        high = tl.max(tl.where(scored, ranks, LOWEST), 0)
        low, reaching = threshold_of(ranks, wanted, low, high, count)

        listed, room = 0, 0  # the blocks before this part, and the ties that may yet be taken
        if first > 0:
            listed = count_of((ranks >= low) & (blocks < first))
        if reaching > wanted:
            tied = scored & (ranks == low)
            room = count_of(tied & (blocks >= first)) - (reaching - wanted)
            listed += tl.minimum(room, 0)
        for start in tl.range(first, tl.minimum(first + part, count), STEP, num_stages=1):
            own = start + tl.arange(0, STEP)
            page = tl.load(pages + own // PER_PAGE, own < count)
            own_ranks, own_scored = _load_ranks(scores, own, extent)
            picked = own_ranks >= low
            if reaching > wanted:
                own_tied = own_scored & (own_ranks == low)
                picked &= ~own_tied | (tl.cumsum(own_tied.to(tl.int32), 0) <= room)
                room -= count_of(own_tied)
            places = listed + tl.cumsum(picked.to(tl.int32), 0) - 1
            tl.store(chosen + places, page * PER_PAGE + own % PER_PAGE, picked)
            if WIDTH > STEP:
                listed += count_of(picked)
