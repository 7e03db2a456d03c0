"""`extend` over chosen blocks of keys, in the dense kernel's own loop.

A head's list of blocks serves as the page table of a shorter sequence, in a cache of one KV head
whose pages are blocks. Its last blocks hold the queries' own tokens, so the mask is the causal one.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import prefill_layout as sizes
from ...layout import PagedKV, Queries
from ...prefill_layout import KeyBlocks
from ..launch import LOG2_E, await_inputs, card_of, launch
from .cache import Geometry, find_owner, scan_width, store_rows, tile_descriptors
from .extend import absorb_tiles
from .softmax import add_sinks, finish, load_operands
from .tiles import extend_tiles

QUERY_BLOCK = tl.constexpr(sizes.QUERY_BLOCK)
DENSE_BLOCKS = tl.constexpr(2)  # of queries, at most, at a prompt's end


def sparse_extend(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    chosen: KeyBlocks,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    """As causal `extend`, over what `choose_key_blocks` chose for the same queries."""
    geo, card = Geometry.of(q, kv, scale, cap), card_of(q.device)
    group, geo = geo.group, replace(geo, kv_heads=1, group=1, page_size=sizes.KEY_BLOCK)
    tiles, (blocks, heads, width) = (
        extend_tiles(geo, q.element_size(), card, 0),
        chosen.blocks.shape,
    )
    k_tiles, v_tiles = tile_descriptors(kv, tiles.keys) if tiles.bulk_copy else (None, None)
    launch(
        _attend_blocks, (blocks * heads * sizes.QUERY_BLOCK // tiles.rows,), card,
        q, kv.k, kv.v, k_tiles, v_tiles, out, *chosen, width,
        queries.first_rows, queries.counts, queries.kv_lens, len(queries), scale * LOG2_E.value,
        sinks, HEADS=heads, GROUP=group, HOLD_PEAK=q.dtype != torch.float16,
        ROWS=tiles.rows, KEYS=tiles.keys, SCAN=scan_width(queries), geo=geo,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


@triton.jit
def _find_block(all_blocks: tl.tensor, turn: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tuple:
    """The KV head that has this turn, the sequence, and how many of its blocks follow the block.

    The longest start first, or the card would idle while they end. Those are each sequence's last
    blocks, which may read every key. The rest go head by head, so that they find their keys in L2.
    """
    last = tl.minimum(all_blocks, DENSE_BLOCKS)
    early_turns = tl.sum(last, 0) * KV_HEADS
    is_early = turn < early_turns
    blocks = tl.where(is_early, last, all_blocks - last)
    turn, of_a_head = tl.where(is_early, turn, turn - early_turns), tl.maximum(tl.sum(blocks, 0), 1)
    sequence, before = find_owner(blocks, turn % of_a_head)
    following = turn % of_a_head - before + tl.where(is_early, 0, DENSE_BLOCKS)
    return turn // of_a_head, sequence, following


@triton.jit(do_not_specialize=["width", "batch"])
def _attend_blocks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    out: tl.tensor,
    blocks: tl.tensor,
    skipped: tl.tensor,
    width: tl.tensor,
    first_rows: tl.tensor,
    counts: tl.tensor,
    kv_lens: tl.tensor,
    batch: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HOLD_PEAK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCAN: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    IN_A_TURN: tl.constexpr = GROUP * QUERY_BLOCK // ROWS
    turn, member = tl.program_id(0) // IN_A_TURN, tl.program_id(0) % IN_A_TURN
    entries = tl.arange(0, SCAN)
    all_blocks = tl.cdiv(tl.load(counts + entries, entries < batch, other=0), QUERY_BLOCK)
    kv_head, sequence, following = _find_block(all_blocks, turn, HEADS // GROUP)
    block = tl.sum(tl.where(entries <= sequence, all_blocks, 0), 0) - 1 - following
    head, part = kv_head * GROUP + member % GROUP, member // GROUP
    await_inputs()
    if (sequence >= batch) | (head >= HEADS):
        return

    count = tl.load(counts + sequence)
    start = (tl.cdiv(count, QUERY_BLOCK) - 1 - following) * QUERY_BLOCK + part * ROWS
    tokens, line = start + tl.arange(0, ROWS), block * HEADS + head
    live = tokens < count
    q_rows = ((tl.load(first_rows + sequence) + tokens) * HEADS + head).to(tl.int64)
    queries = load_operands(q + q_rows * geo.dim, live, geo)

    prefix = tl.load(kv_lens + sequence) - count - tl.load(skipped + line) * geo.page_size
    end = tl.where(start < count, prefix + tl.minimum(start + ROWS, count), 0)
    stop = tl.cdiv(end, KEYS)
    cache = (k, None, v, None), blocks + line.to(tl.int64) * width, 0, end
    softmax = absorb_tiles(
        queries, cache, k_tiles, v_tiles, 0, tl.minimum((prefix + start) // KEYS, stop), stop,
        prefix + tokens, None, live, scale, 0, HOLD_PEAK, KEYS, geo,
    )  # fmt: skip
    output, log_sum = finish(softmax, geo)
    if sinks is not None:
        output, _ = add_sinks(output, log_sum, sinks + tl.full([ROWS], head, tl.int32), live)
    store_rows(out + q_rows * geo.value_dim, live, output, geo.value_dim)
