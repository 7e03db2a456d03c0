"""The pieces of flash attention that decode and extend share.

Online softmax follows FlashAttention (Dao et al., 2022), and the merge of split runs follows
Flash-Decoding (Dao et al., 2023). Logits are kept in base 2.

A sink is a query head's learnt logit, which takes its share of the softmax and adds no value. It is
like one more key, so of the runs that are merged into a row, only one may count it.
"""

import triton
import triton.language as tl

from ..launch import LOG2_E, dot
from .cache import FLOOR, capped, load_cached, load_queries, page_row, page_rows
from .paired import absorb_pairs, joined, split_queries

# The largest sum of weights at a held peak; times a value, it still fits in float32.
MOST_WEIGHT = tl.constexpr(2.0**100)


@triton.jit
def load_operands(starts: tl.tensor, valid: tl.tensor, geo: tl.constexpr) -> tl.tuple:
    """The queries as `take_in` wants them."""
    queries = load_queries(starts, valid, geo)
    if geo.paired:
        return split_queries(queries)
    else:
        return queries


@triton.jit
def read_tile(
    queries: tl.tuple, tensors: tl.tuple, rows: tl.tensor, valid: tl.tensor, geo: tl.constexpr
) -> tl.tuple:
    """Logits [ROWS, KEYS] and values [KEYS, Dv], from the tensors k, k_scales, v and v_scales."""
    dtype: tl.constexpr = queries[0].dtype
    cached = tensors[0], tensors[1], rows, valid
    keys = load_cached(cached, geo.dim, 0, geo.main, geo.dim, dtype)
    logits = tl.zeros([queries[0].shape[0], rows.shape[0]], tl.float32)
    logits = dot(queries[0], tl.trans(keys), logits)
    if geo.rest > 0:
        rest = load_cached(cached, geo.dim, geo.main, geo.rest, geo.dim, dtype)
        logits = dot(queries[1], tl.trans(rest), logits)
    logits = capped(logits, geo)
    if geo.shares_rows:
        return logits, keys
    else:
        cached = tensors[2], tensors[3], rows, valid
        return logits, load_cached(
            cached, geo.value_stride, 0, geo.value_tile, geo.value_dim, dtype
        )


@triton.jit
def take_in(
    softmax: tl.tuple,
    queries: tl.tuple,
    tensors: tl.tuple,
    rows: tl.tensor,
    valid: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    geo: tl.constexpr,
) -> tl.tuple:
    """Attend to the valid ones of these rows [KEYS], where `visible` [ROWS, KEYS] allows."""
    if geo.paired:
        return absorb_pairs(softmax, queries, tensors, rows, valid, visible, scale, geo)
    else:
        logits, values = read_tile(queries, tensors, rows, valid, geo)
        return absorb(softmax, tl.where(visible, logits, float("-inf")), values, scale)


@triton.jit
def empty_softmax(ROWS: tl.constexpr, geo: tl.constexpr) -> tl.tuple:
    """Running maximum [ROWS], weight sum [ROWS] and weighted values [ROWS, Dv]."""
    WIDTH: tl.constexpr = geo.value_tile // (1 + geo.paired)
    peak, total = tl.full([ROWS], FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    if geo.paired:
        return peak, total, acc, acc  # the even channels, and the odd
    else:
        return peak, total, acc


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
def absorb_whole(
    softmax: tl.tuple,
    queries: tl.tuple,
    cache: tl.tuple,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    start: tl.tensor,
    scale: tl.tensor,
    HOLD_PEAK: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tuple:
    """Take in the tile of keys from `start`, all of which every row sees.

    cache: the layer's tensors, a sequence's pages, the KV head, and the end of its keys
    """
    tensors, pages, head, end = cache
    every, rows = tl.full([KEYS], True, tl.int1), page_rows(pages, head, start, end, KEYS, geo)
    if geo.paired:
        return take_in(softmax, queries, tensors, rows, every, every[None, :], scale, geo)
    else:
        if k_tiles is not None:
            row = page_row(pages, head, start, end, geo)
            logits = tl.zeros([queries[0].shape[0], KEYS], tl.float32)
            logits = capped(dot(queries[0], tl.trans(k_tiles.load([row, 0])), logits), geo)
            values = v_tiles.load([row, 0])
        else:
            logits, values = read_tile(queries, tensors, rows, every, geo)
        if HOLD_PEAK:
            return absorb_at_peak(softmax, logits, values, scale)
        else:
            return absorb(softmax, logits, values, scale)


@triton.jit
def finish(softmax: tl.tuple, geo: tl.constexpr) -> tl.tuple:
    """The normalised output [ROWS, Dv] and its log-sum-exp [ROWS]."""
    peak, total = softmax[0], softmax[1]
    acc = joined(softmax[2], softmax[3]) if geo.paired else softmax[2]
    total = tl.where(total == 0, 1.0, total)
    return acc * (1.0 / total)[:, None], peak + tl.log2(total)


@triton.jit
def add_sinks(
    output: tl.tensor, log_sum: tl.tensor, sinks: tl.tensor, counted: tl.tensor
) -> tl.tuple:
    """What `finish` gave, with the logits at `sinks` [ROWS] in the softmax where `counted`.

    They come last, because a held peak that began at a high sink would round every weight to 0.
    """
    sink = tl.load(sinks, counted, other=float("-inf")).to(tl.float32) * LOG2_E
    peak = tl.maximum(log_sum, sink)
    of_keys = tl.exp2(log_sum - peak)
    total = of_keys + tl.exp2(sink - peak)
    return output * (of_keys / total)[:, None], peak + tl.log2(total)


@triton.jit
def merge_runs(
    partials: tl.tensor,
    log_sums: tl.tensor,
    firsts: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tuple:
    """As `finish`, for rows that are merged from `count` runs, STRIDE rows apart from its first."""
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
    total = tl.where(total == 0, 1.0, total)
    return acc * (1.0 / total), (peak + tl.log2(total)).reshape(ROWS)
