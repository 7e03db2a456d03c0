"""The copies that eviction makes: of the latest queries, and of the entries that survive."""

import triton
import triton.language as tl
from torch import Tensor

from ..attention.cache import load_rows, store_rows
from ..launch import await_inputs, card_of, launch, power_of_two

TILE_BYTES = 16 << 10
COPIED_HEADS = 16


def remember_queries(q: Tensor, places: Tensor, ring: Tensor) -> None:
    """ring[places] = q, but for the tokens whose place is 0.

    q:    [T, Hq, D]; a token's heads are contiguous
    ring: [places, Hq, D] contiguous
    """
    _, heads, dim = q.shape
    launch(
        _remember, (len(q),), card_of(q.device), q, q.stride(0), places, ring,
        WIDTH=heads * dim, TILE=power_of_two(min(heads, COPIED_HEADS) * dim),
    )  # fmt: skip


def move_entries(source: Tensor, slots: Tensor, first: int, target: Tensor, table: Tensor) -> None:
    """Make the entry in slots[n, h, i] entry i of sequence n, for each head apart.

    The cache tensors may be one and the same, if no entry moves to a later place in its sequence.

    source: [pages, Hkv, page_size, width], the slots from `first` on; other slots are skipped
    slots:  [N, Hkv, kept] int32, contiguous
    target: [pages, Hkv, page_size, width]
    table:  [N, W] int32, each sequence's pages in `target`
    """
    pages, kv_heads, page_size, width = source.shape
    tile = power_of_two(width)
    launch(
        _move, (len(slots), kv_heads), card_of(target.device),
        source, slots, first, pages * page_size, target, table, table.stride(0), slots.shape[2],
        PAGE=page_size, WIDTH=width, TILE=tile,
        ENTRIES=min(256, TILE_BYTES // (tile * source.element_size())),
    )  # fmt: skip


@triton.jit
def _remember(
    q: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    ring: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    await_inputs()
    place = tl.load(places + token).to(tl.int64)
    if place > 0:
        for start in range(0, WIDTH, TILE):
            channels = start + tl.arange(0, TILE)
            values = tl.load(q + token * stride + channels, channels < WIDTH)
            tl.store(ring + place * WIDTH + channels, values, channels < WIDTH)


@triton.jit(do_not_specialize=["first", "held", "table_stride", "kept"])
def _move(
    source: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    target: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    kept: tl.tensor,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """A program takes its head's entries in order, so none is overwritten before it is read."""
    sequence, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    slots += (sequence * heads + head) * kept
    ALIGNED: tl.constexpr = WIDTH & -WIDTH
    await_inputs()
    for start in tl.range(0, kept, ENTRIES, num_stages=1):
        entries = start + tl.arange(0, ENTRIES)
        slot = tl.load(slots + entries, entries < kept, other=-1).to(tl.int64) - first
        page = tl.load(table + sequence * table_stride + entries // PAGE, entries < kept, other=0)
        old = ((slot // PAGE * heads + head) * PAGE + slot % PAGE) * WIDTH
        new = ((page.to(tl.int64) * heads + head) * PAGE + entries % PAGE) * WIDTH
        moves = (slot >= 0) & (slot < held)
        tile = load_rows(source + tl.multiple_of(old, ALIGNED), moves, 0, TILE, WIDTH)
        tl.debug_barrier()  # another warp's entry may be where this one's goes
        store_rows(target + tl.multiple_of(new, ALIGNED), moves, tile, WIDTH)
