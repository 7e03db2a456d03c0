"""The pieces of flash attention over a paged cache that decode and extend share.

Online softmax follows FlashAttention (Dao et al., 2022), and the merge of split runs follows
Flash-Decoding (Dao et al., 2023). Logits are kept in base 2.
"""

from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ...layout import PagedKV, Queries
from ..fp8 import decode
from ..launch import dot, power_of_two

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

    @classmethod
    def of(cls, q: Tensor, kv: PagedKV) -> Self:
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
        )


def scan_width(queries: Queries) -> int:
    """Entries in a kernel's scan over the batch: one size serves every usual batch."""
    return max(512, power_of_two(len(queries)))


@triton.jit
def find_owner(sizes: tl.tensor, item: tl.tensor) -> tl.tuple:
    """With runs of `sizes` laid end to end: the run that holds `item`, and where it begins."""
    before = tl.cumsum(sizes, 0) <= item
    return tl.sum(before.to(tl.int32), 0), tl.sum(tl.where(before, sizes, 0), 0)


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
    """`load_rows` from a plane, its scales or None, rows of it, and which of them are valid."""
    rows, valid = cached[2], cached[3]
    tile = load_rows(cached[0] + rows * STRIDE, valid, first, TILE, DIM)
    if cached[1] is not None:
        scales = tl.load(cached[1] + rows, valid, other=0.0)
        return decode(tile).to(dtype) * scales.to(dtype)[:, None]
    else:
        return tile


@triton.jit
def read_tile(
    queries: tl.tuple, planes: tl.tuple, rows: tl.tensor, valid: tl.tensor, geo: tl.constexpr
) -> tl.tuple:
    """Logits [ROWS, KEYS] and values [KEYS, Dv], from the planes k, k_scales, v and v_scales."""
    dtype: tl.constexpr = queries[0].dtype
    cached = planes[0], planes[1], rows, valid
    keys = load_cached(cached, geo.dim, 0, geo.main, geo.dim, dtype)
    logits = tl.zeros([queries[0].shape[0], rows.shape[0]], tl.float32)
    logits = dot(queries[0], tl.trans(keys), logits)
    if geo.rest > 0:
        rest = load_cached(cached, geo.dim, geo.main, geo.rest, geo.dim, dtype)
        logits = dot(queries[1], tl.trans(rest), logits)
    if geo.shares_rows:
        return logits, keys
    else:
        cached = planes[2], planes[3], rows, valid
        return logits, load_cached(
            cached, geo.value_stride, 0, geo.value_tile, geo.value_dim, dtype
        )


@triton.jit
def empty_softmax(ROWS: tl.constexpr, geo: tl.constexpr) -> tl.tuple:
    """Running maximum [ROWS], weight sum [ROWS] and weighted values [ROWS, Dv]."""
    WIDTH: tl.constexpr = geo.value_tile
    return (
        tl.full([ROWS], FLOOR, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, WIDTH], tl.float32),
    )


@triton.jit
def absorb(softmax: tl.tuple, logits: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    peak, total, acc = softmax
    new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
    weights = tl.exp2(logits * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    return new_peak, total, dot(weights.to(values.dtype), values, acc * decay[:, None])


@triton.jit
def absorb_at_peak(
    softmax: tl.tuple, logits: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """`absorb` that leaves the peak where it is: no maximum, no rescaling, and it may overflow."""
    peak, total, acc = softmax
    weights = tl.exp2(logits * scale - peak[:, None])
    return peak, total + tl.sum(weights, 1), dot(weights.to(values.dtype), values, acc)


@triton.jit
def finish(softmax: tl.tuple) -> tl.tuple:
    """The normalised output [ROWS, Dv] and its log-sum-exp [ROWS]."""
    peak, total, acc = softmax
    total = tl.where(total == 0, 1.0, total)
    return acc * (1.0 / total)[:, None], peak + tl.log2(total)


@triton.jit
def merge_runs(
    partials: tl.tensor,
    log_sums: tl.tensor,
    firsts: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """Outputs [ROWS, Dv], each merged from `count` runs, STRIDE rows apart from its first."""
    ROWS: tl.constexpr = firsts.shape[0]
    WIDTH: tl.constexpr = geo.value_tile
    channels = tl.arange(0, WIDTH)[None, :]
    peak = tl.full([ROWS, 1], FLOOR, tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    # The time is the loads' latency, so several runs are in flight and no thread needs another.
    RUNS: tl.constexpr = max(1, min(8, 8192 // (ROWS * WIDTH)))
    for start in tl.range(0, count, RUNS, num_stages=1):
        loaded = ()
        for run in tl.static_range(RUNS):
            rows = firsts[:, None] + (start + run) * STRIDE
            valid = start + run < tl.where(live, count, 0)[:, None]
            places = partials + rows.to(tl.int64) * geo.value_dim + channels
            # Past L1: other programs of the same launch may have written these.
            log_sum = tl.load(log_sums + rows, valid, float("-inf"), cache_modifier=".cg")
            output = tl.load(places, valid & (channels < geo.value_dim), 0.0, cache_modifier=".cg")
            loaded += ((log_sum, output),)
        for run in tl.static_range(RUNS):
            log_sum, output = loaded[run]
            new_peak = tl.maximum(peak, log_sum)
            weight, decay = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
            peak, total, acc = new_peak, total * decay + weight, acc * decay + output * weight
    return acc * (1.0 / tl.where(total == 0, 1.0, total))
