"""An entry's worth: the attention that it gets, against its likeness to the others.

The score is that of R-KV (Cai et al., 2025), with the linear-time redundancy of FlowCache: the mean
cosine of a key with all others is its product with the sum of the unit keys. Both terms need a
total over all keys, so the keys are read twice. Either pass may be given them in any chunks.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...layout import NORM_EPS, PagedKV, ScoreState
from ..attention.cache import Geometry, load_cached, load_queries
from ..launch import LOG2_E, await_inputs, card_of, dot, launch, power_of_two

EPS = tl.constexpr(NORM_EPS)
TILE_BYTES = 16 << 10  # of keys
# A group's queries stay in shared memory if they take no more. Else each tile loads them again.
HELD_BYTES = 64 << 10
BLENDED_ENTRIES = 1024


def total_keys(state: ScoreState, kv: PagedKV, first: int) -> None:
    """The first pass: add a chunk's candidates to the state's totals.

    kv: line n of its table holds the entries of sequence n from `first` on
    """
    _pass_over(state, kv, first, weighs=False)


def weigh_keys(state: ScoreState, kv: PagedKV, first: int) -> None:
    """The second pass: write the attention and the likeness of a chunk's candidates."""
    _pass_over(state, kv, first, weighs=True)


def blend_scores(state: ScoreState, scores: Tensor, mix: float, smoothing: int) -> None:
    """Write mix * importance - (1 - mix) * redundancy at the candidates' places in `scores`.

    Importance is the most attention among `smoothing` neighbours, and redundancy the softmax of
    likeness.

    scores: [N, Hkv, L] float32, contiguous
    """
    launch(
        _blend, (scores.shape[0] * scores.shape[1],), card_of(scores.device),
        state.attention, state.likeness, scores, scores.shape[2],
        state.candidates.start, len(state.candidates), float(mix),
        REACH=smoothing // 2, TILE=BLENDED_ENTRIES,
    )  # fmt: skip


def _pass_over(state: ScoreState, kv: PagedKV, first: int, weighs: bool) -> None:
    q, held, candidates = state.q, state.held_by(kv, first), state.candidates
    geo = Geometry.of(q[0], kv)
    row_bytes, queries = (geo.main + geo.rest) * q.element_size(), max(16, power_of_two(q.shape[1]))
    keys = max(16, min(64, TILE_BYTES // (geo.main * q.element_size())))
    is_held = geo.group * queries * row_bytes <= HELD_BYTES
    launch(
        _read_keys, (len(q), geo.kv_heads), card_of(q.device),
        q, state.scales, kv.k, kv.k_scales, kv.table, kv.table.stride(0),
        state.peaks, state.masses, state.directions,
        state.attention if weighs else None, state.likeness if weighs else None,
        held.start - first, held.stop - first, first - candidates.start, len(candidates),
        WINDOW=q.shape[1], QUERIES=queries, KEYS=keys,
        MEAN=state.pools_mean, UNROLL=geo.group if is_held else 1, geo=geo,
        num_stages=2 if geo.main <= 128 else 1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_stride", "begin", "end", "shift", "count"])
def _read_keys(
    q: tl.tensor,
    scales: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    directions: tl.tensor,
    attention: tl.tensor,
    likeness: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MEAN: tl.constexpr,
    UNROLL: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    """Entries `begin` to `end` of the chunk, whose entry 0 is number `shift` of `count`."""
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    line = sequence * geo.kv_heads + head
    queries, pages = tl.arange(0, QUERIES), table + sequence * table_stride
    live = queries < WINDOW
    q += ((sequence * WINDOW + queries) * geo.kv_heads + head) * geo.group * geo.dim
    peaks, masses = peaks + line * WINDOW + queries, masses + line * WINDOW + queries
    directions += line * geo.dim
    # With no rest, the second part has no channel that is below `dim`.
    main, rest = tl.arange(0, geo.main), geo.main + tl.arange(0, max(geo.rest, 1))
    await_inputs()
    scale = tl.load(scales + sequence) * LOG2_E
    peak, mass = tl.load(peaks, live, other=0.0), tl.load(masses, live, other=1.0)
    main_sum = tl.load(directions + main, main < geo.dim, other=0.0)
    rest_sum = tl.load(directions + rest, rest < geo.dim, other=0.0)
    dtype: tl.constexpr = load_queries(q, live, geo)[0].dtype

    for start in range(begin // KEYS * KEYS, end, KEYS):
        entries = start + tl.arange(0, KEYS)
        valid = (entries >= begin) & (entries < end)
        # Not `page_rows`: the rows of all layers together may pass 2^31.
        page = tl.load(pages + entries // geo.page_size, valid, other=0).to(tl.int64)
        rows = (page * geo.kv_heads + head) * geo.page_size + entries % geo.page_size
        cached = k, k_scales, rows, valid
        keys = load_cached(cached, geo.dim, 0, geo.main, geo.dim, dtype)
        wide = keys.to(tl.float32)
        squares, more_keys, more_wide = tl.sum(wide * wide, 1), keys, wide
        if geo.rest > 0:
            more_keys = load_cached(cached, geo.dim, geo.main, geo.rest, geo.dim, dtype)
            more_wide = more_keys.to(tl.float32)
            squares += tl.sum(more_wide * more_wide, 1)
        inverse = 1.0 / (tl.sqrt(squares) + EPS)
        logits = _pooled_logits(q, live, keys, more_keys, MEAN, UNROLL, geo) * scale

        if attention is None:
            logits = tl.where(valid[:, None], logits, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(logits, 0))
            mass = mass * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[None, :]), 0)
            peak = new_peak
            main_sum += tl.sum(wide * inverse[:, None], 0)
            if geo.rest > 0:
                rest_sum += tl.sum(more_wide * inverse[:, None], 0)
        else:
            shares = tl.exp2(logits - peak[None, :]) * tl.where(live, 1.0 / mass, 0.0)[None, :]
            products = tl.sum(wide * main_sum[None, :], 1)
            if geo.rest > 0:
                products += tl.sum(more_wide * rest_sum[None, :], 1)
            places = line * count + shift + entries
            tl.store(attention + places, tl.sum(shares, 1) / WINDOW, valid)
            tl.store(likeness + places, (products - squares * inverse) * inverse / count, valid)

    if attention is None:
        tl.store(peaks, peak, live)
        tl.store(masses, mass, live)
        tl.store(directions + main, main_sum, main < geo.dim)
        tl.store(directions + rest, rest_sum, rest < geo.dim)


@triton.jit
def _pooled_logits(
    q: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    more_keys: tl.tensor,
    MEAN: tl.constexpr,
    UNROLL: tl.constexpr,
    geo: tl.constexpr,
) -> tl.tensor:
    """[KEYS, QUERIES], over the group whose first head's queries are at `q`."""
    pooled = tl.full([keys.shape[0], q.shape[0]], 0.0 if MEAN else float("-inf"), tl.float32)
    for first in range(0, geo.group, UNROLL):
        for member in tl.static_range(UNROLL):
            main, rest = load_queries(q + (first + member) * geo.dim, live, geo)
            logits = dot(keys, tl.trans(main), tl.zeros_like(pooled))
            if geo.rest > 0:
                logits = dot(more_keys, tl.trans(rest), logits)
            pooled = pooled + logits / geo.group if MEAN else tl.maximum(pooled, logits)
    return pooled


@triton.jit(do_not_specialize=["width", "first", "count"])
def _blend(
    attention: tl.tensor,
    likeness: tl.tensor,
    scores: tl.tensor,
    width: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    mix: tl.tensor,
    REACH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    line, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    attention, likeness = attention + line * count, likeness + line * count
    await_inputs()
    # A mean of cosines is within ±1, so its softmax needs no peak.
    masses = tl.zeros([TILE], tl.float32)
    for start in range(0, count, TILE):
        masses += tl.exp(tl.load(likeness + start + lanes, start + lanes < count, float("-inf")))
    penalty = (1.0 - mix) / tl.sum(masses, 0)

    for start in range(0, count, TILE):
        places = start + lanes
        importance = tl.zeros([TILE], tl.float32)
        for step in range(-REACH, REACH + 1):
            near = places + step
            shares = tl.load(attention + near, (near >= 0) & (near < count), other=0.0)
            importance = tl.maximum(importance, shares)
        alike = tl.exp(tl.load(likeness + places, places < count, other=0.0))
        score = mix * importance - penalty * alike
        tl.store(scores + line * width + first + places, score, places < count)
