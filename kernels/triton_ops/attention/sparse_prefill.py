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
    # Programs that run together have the same KV head, so they find its keys in L2.
    launch(
        _attend_blocks, (group * sizes.QUERY_BLOCK // tiles.rows, blocks, heads // group), card,
        q, kv.k, kv.v, k_tiles, v_tiles, out, *chosen, width,
        queries.first_rows, queries.counts, queries.kv_lens, len(queries), scale * LOG2_E.value,
        sinks, HEADS=heads, GROUP=group, HOLD_PEAK=q.dtype != torch.float16,
        ROWS=tiles.rows, KEYS=tiles.keys, SCAN=scan_width(queries), geo=geo,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
    )  # fmt: skip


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
    # A sequence's last blocks read the most keys, so they start first.
    block = tl.num_programs(1) - 1 - tl.program_id(1)
    head, part = tl.program_id(2) * GROUP + tl.program_id(0) % GROUP, tl.program_id(0) // GROUP
    entries = tl.arange(0, SCAN)
    all_counts = tl.load(counts + entries, entries < batch, other=0)
    sequence, first_block = find_owner(tl.cdiv(all_counts, QUERY_BLOCK), block)
    await_inputs()
    if sequence >= batch:
        return

    count, start = tl.load(counts + sequence), (block - first_block) * QUERY_BLOCK + part * ROWS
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
