"""The pieces of flash attention over a paged cache that decode and extend share.

Online softmax follows FlashAttention (Dao et al., 2022), and the merge of split runs follows
Flash-Decoding (Dao et al., 2023). Logits are kept in base 2.
"""

import math
from dataclasses import dataclass
from typing import Self

import triton
import triton.language as tl
from torch import Tensor

from ..layout import PagedKV, Queries
from .launch import dot, power_of_two

LOG2_E = math.log2(math.e)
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

    @classmethod
    def of(cls, q: Tensor, kv: PagedKV) -> Self:
        _, kv_heads, page_size, dim = kv.k.shape
        value_dim = kv.v.shape[3]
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
            value_tile=max(16, power_of_two(value_dim)),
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
def cache_rows(
    units: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    UNIT: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """Where tokens start..start + KEYS lie, given the pages or blocks of UNIT tokens in order."""
    steps = tl.arange(0, KEYS)
    if UNIT % KEYS == 0:
        unit = tl.load(units + start // UNIT)
        within = start % UNIT + steps
    else:
        unit = tl.load(units + (start + steps) // UNIT, mask=valid, other=0)
        within = (start + steps) % UNIT
    per_page: tl.constexpr = geo.page_size // UNIT
    first = ((unit // per_page) * geo.kv_heads + head) * geo.page_size + (unit % per_page) * UNIT
    return (first + within).to(tl.int64)


@triton.jit
def load_rows(
    starts: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, TILE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Channels FIRST..FIRST + TILE of rows that are DIM wide, with zeros for padding."""
    channels = FIRST + tl.arange(0, TILE)[None, :]
    if FIRST + TILE > DIM:
        return tl.load(starts[:, None] + channels, valid[:, None] & (channels < DIM), other=0.0)
    else:
        return tl.load(starts[:, None] + channels, valid[:, None], other=0.0)


@triton.jit
def store_rows(starts: tl.tensor, valid: tl.tensor, tile: tl.tensor, DIM: tl.constexpr) -> None:
    channels = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts[:, None] + channels, tile, valid[:, None] & (channels < DIM))


@triton.jit
def load_queries(starts: tl.tensor, valid: tl.tensor, geo: tl.constexpr) -> tl.tuple:
    main = load_rows(starts, valid, 0, geo.main, geo.dim)
    if geo.rest > 0:
        return main, load_rows(starts, valid, geo.main, geo.rest, geo.dim)
    else:
        return main, main


@triton.jit
def key_logits(
    queries: tl.tuple, k: tl.tensor, rows: tl.tensor, valid: tl.tensor, geo: tl.constexpr
) -> tl.tensor:
    starts = k + rows * geo.dim
    logits = tl.zeros([queries[0].shape[0], rows.shape[0]], tl.float32)
    logits = dot(queries[0], tl.trans(load_rows(starts, valid, 0, geo.main, geo.dim)), logits)
    if geo.rest > 0:
        rest = load_rows(starts, valid, geo.main, geo.rest, geo.dim)
        logits = dot(queries[1], tl.trans(rest), logits)
    return logits


@triton.jit
def load_values(v: tl.tensor, rows: tl.tensor, valid: tl.tensor, geo: tl.constexpr) -> tl.tensor:
    return load_rows(v + rows * geo.value_stride, valid, 0, geo.value_tile, geo.value_dim)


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
def finish(softmax: tl.tuple) -> tl.tuple:
    """The normalised output [ROWS, Dv] and its log-sum-exp [ROWS]."""
    peak, total, acc = softmax
    total = tl.where(total == 0, 1.0, total)
    return acc * (1.0 / total)[:, None], peak + tl.log2(total)


@triton.jit
def merge_runs(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    """Write to `out` [Dv] the merge of `count` runs, STRIDE rows apart from row `first`."""
    peak = tl.full([], FLOOR, tl.float32)
    total = tl.zeros([], tl.float32)
    WIDTH: tl.constexpr = geo.value_tile
    acc = tl.zeros([WIDTH], tl.float32)
    for start in range(0, count, 8):
        runs = start + tl.arange(0, 8)
        rows = (first + runs * STRIDE).to(tl.int64)
        log_sum = tl.load(log_sums + rows, runs < count, other=float("-inf"))
        starts = partials + rows * geo.value_dim
        outputs = load_rows(starts, runs < count, 0, WIDTH, geo.value_dim)
        new_peak = tl.maximum(peak, tl.max(log_sum, 0))
        weights = tl.exp2(log_sum - new_peak)
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 0)
        acc = acc * decay + tl.sum(outputs * weights[:, None], 0)
        peak = new_peak
    channels = tl.arange(0, WIDTH)
    tl.store(out + channels, acc / total, channels < geo.value_dim)
