"""Finding a tile of a paged cache, and loading it."""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from ...layout import PagedKV, Queries
from ..fp8 import decode
from ..launch import LOG2_E, power_of_two

# A finite floor for the running maximum, so that a row with nothing visible gives 0 and no NaN.
FLOOR = tl.constexpr(-1e30)


@dataclass(frozen=True)
class Geometry:
    """A layer's sizes, known to the compiler."""

    kv_heads: int
    group: int  # query heads to a KV head
    page_size: int
    dim: int
    value_dim: int
    value_stride: int
    main: int  # channels in the first query-key product
    rest: int  # channels in the second, or 0: 576 is 512 + 64, not 1024
    value_tile: int
    shares_rows: bool  # the values are the keys' main channels, and are loaded once
    is_fp8: bool
    cap: float = 0.0  # a soft cap on query-key products, before they are scaled; 0 for none
    paired: bool = False  # its FP8 codes are read two at a time

    @classmethod
    def of(cls, q: Tensor, kv: PagedKV, scale: float = 1.0, cap: float | None = None) -> Self:
        _, kv_heads, page_size, dim = kv.k.shape
        value_dim = kv.v.shape[3]
        value_tile = max(16, power_of_two(value_dim))
        main, rest = max(16, power_of_two(dim)), 0
        if dim > 64 and dim - main // 2 <= main // 4:
            main, rest = main // 2, max(16, power_of_two(dim - main // 2))
        return cls(
            kv_heads=kv_heads,
            group=q.shape[1] // kv_heads,
            page_size=page_size,
            dim=dim,
            value_dim=value_dim,
            value_stride=kv.v.stride(1) // page_size,
            main=main,
            rest=rest,
            value_tile=value_tile,
            shares_rows=kv.shares_rows and value_tile == main,
            is_fp8=kv.k_scales is not None,
            cap=cap / scale if cap else 0.0,
        )


def tile_descriptors(kv: PagedKV, keys: int) -> tuple[TensorDescriptor, TensorDescriptor]:
    """For the tensor memory accelerator, of tiles of so many keys and of their values."""
    k, v = (TensorDescriptor.from_tensor(x.flatten(0, 2), [keys, x.shape[3]]) for x in (kv.k, kv.v))
    return k, v


def scan_width(queries: Queries) -> int:
    """Entries in a kernel's scan over the batch: one size serves every usual batch."""
    return max(512, power_of_two(len(queries)))


@triton.jit
def find_owner(sizes: tl.tensor, item: tl.tensor) -> tl.tuple:
    """With runs of `sizes` laid end to end: the run that holds `item`, and where it begins."""
    before = tl.cumsum(sizes, 0) <= item
    return tl.sum(before.to(tl.int32), 0), tl.sum(tl.where(before, sizes, 0), 0)


@triton.jit
def capped(products: tl.tensor, geo: tl.constexpr) -> tl.tensor:
    """cap * tanh(products / cap), by one exponential."""
    if geo.cap > 0:
        return geo.cap - 2 * geo.cap / (1.0 + tl.exp2(products * (2 * LOG2_E / geo.cap)))
    else:
        return products


@triton.jit
def block_rows(
    blocks: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """The cache rows of `tokens` below `end`, counted along a list of blocks."""
    PER_PAGE: tl.constexpr = geo.page_size // BLOCK
    block = tl.load(blocks + tokens // BLOCK, mask=tokens < end, other=0)
    first = ((block // PER_PAGE) * geo.kv_heads + head) * geo.page_size + (block % PER_PAGE) * BLOCK
    return (first + tokens % BLOCK).to(tl.int64)


@triton.jit
def page_row(
    pages: tl.tensor, head: tl.tensor, token: tl.tensor, end: tl.tensor, geo: tl.constexpr
) -> tl.tensor:
    """The cache row of one token below `end`."""
    entry = pages + tl.maximum(tl.minimum(token, end - 1), 0) // geo.page_size
    if cuda_capability_geq(9, 0):
        # Hidden from Triton's pipeliner, which would spend a stage and barriers on this load.
        # It then runs ahead of the loop's end unmasked, hence the clamp.
        load: tl.constexpr = "ld.global.nc.b32 $0, [$1];"
        page = tl.inline_asm_elementwise(load, "=r,l", [entry], tl.int32, is_pure=True, pack=1)
    else:
        page = tl.load(entry)
    return (page * geo.kv_heads + head) * geo.page_size + token % geo.page_size


@triton.jit
def page_rows(
    pages: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """The cache rows of the tile of tokens that begins at `start`."""
    if geo.page_size % KEYS == 0:
        return (page_row(pages, head, start, end, geo) + tl.arange(0, KEYS)).to(tl.int64)
    else:
        return block_rows(pages, head, start + tl.arange(0, KEYS), end, geo.page_size, geo)


@triton.jit
def load_rows(
    starts: tl.tensor, valid: tl.tensor, first: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """TILE channels from `first`, a multiple of it, of rows that are DIM wide; else zeros."""
    channels = first + tl.arange(0, TILE)[None, :]
    if DIM % TILE != 0:
        return tl.load(starts[:, None] + channels, valid[:, None] & (channels < DIM), other=0.0)
    else:
        return tl.load(starts[:, None] + channels, valid[:, None], other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, valid: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + channels, tile, valid[:, None] & (channels < DIM))


@triton.jit
def load_operand(
    starts: tl.tensor, valid: tl.tensor, first: tl.tensor, TILE: tl.constexpr, geo: tl.constexpr
) -> tl.tensor:
    """Queries in the type of their products: float16 over FP8, which widens to that in one step."""
    tile = load_rows(starts, valid, first, TILE, geo.dim)
    return tile.to(tl.float16) if geo.is_fp8 and tile.dtype == tl.bfloat16 else tile


@triton.jit
def load_queries(starts: tl.tensor, valid: tl.tensor, geo: tl.constexpr) -> tl.tuple:
    main = load_operand(starts, valid, 0, geo.main, geo)
    if geo.rest > 0:
        return main, load_operand(starts, valid, geo.main, geo.rest, geo)
    else:
        return main, main


@triton.jit
def load_cached(
    cached: tl.tuple,
    STRIDE: tl.constexpr,
    first: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`load_rows` from a tensor, its scales or None, rows of it, and which of them are valid."""
    rows, valid = cached[2], cached[3]
    # Triton 3.6 takes rows that come in aligned runs to be aligned each, and would load too wide.
    starts = cached[0] + tl.multiple_of(rows * STRIDE, STRIDE & -STRIDE)
    tile = load_rows(starts, valid, first, TILE, DIM)
    if cached[1] is not None:
        scales = tl.load(cached[1] + rows, valid, other=0.0)
        return decode(tile).to(dtype) * scales.to(dtype)[:, None]
    else:
        return tile
