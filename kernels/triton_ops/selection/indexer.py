"""The trained indexer of DeepSeek sparse attention: a score for each cached token, and the top-k.

Every query chooses for itself, in prefill too, so each is an entry of `Queries` with one row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import PagedKV, Queries, Selection
from ..attention.cache import Geometry, load_cached, load_queries, page_rows
from ..launch import await_inputs, card_of, ceil_div, dot, launch, power_of_two
from .blocks import LOWEST, middle_of, sortable

SCORED_KEYS = 64
PROGRAMS_PER_SM = 8
STAGES = 3
RANKED_TOKENS = 4096  # at a time
RANKING_WARPS = 8


def score_tokens(q: Tensor, weights: Tensor, kv: PagedKV, queries: Queries, count: int) -> Tensor:
    """For each cached key, the weighted sum over heads of ReLU(query . key).

    q:       [T, Hi, D] contiguous, and weights [T, Hi]
    kv:      the indexer's keys, as one KV head
    returns: [B, W] float32; undefined past a query's own token, and if it has only `count` keys
    """
    geo, card = Geometry.of(q, kv), card_of(q.device)
    scores = q.new_empty(len(queries), kv.table.shape[1] * kv.page_size, dtype=torch.float32)
    shares = ceil_div(card.multiprocessors * PROGRAMS_PER_SM, len(queries))
    launch(
        _score_tokens, (len(queries), shares), card,
        q, weights, kv.k, kv.k_scales, scores, kv.table, kv.table.shape[1],
        queries.first_rows, queries.request_slots, queries.kv_lens, count,
        HEADS=max(16, power_of_two(geo.group)), KEYS=SCORED_KEYS, geo=geo,
        num_stages=STAGES if q.element_size() == 2 else 1,
    )  # fmt: skip
    return scores


def top_tokens(
    scores: Tensor, kv: PagedKV, queries: Queries, kept: Tensor, count: int
) -> Selection:
    """The kept[b] best tokens of each query, as blocks of one token. Ties go to the earlier.

    kept: [B] int32, the lesser of `count` and the query's keys
    """
    listed = torch.empty_like(scores, dtype=torch.int32)
    chosen = scores.new_empty(len(queries), 1, count, dtype=torch.int32)
    launch(
        _top_tokens, (len(queries),), card_of(scores.device),
        scores, listed, chosen, count, kv.table, kv.table.shape[1],
        queries.request_slots, queries.kv_lens, kept,
        PAGE=kv.page_size, TILE=RANKED_TOKENS, num_warps=RANKING_WARPS,
    )  # fmt: skip
    return Selection(chosen, kept, 1)


@triton.jit(do_not_specialize=["table_width", "count"])
def _score_tokens(
    q: tl.tensor,
    weights: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    scores: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_rows: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    geo: tl.constexpr,
) -> None:
    query, heads = tl.program_id(0), tl.arange(0, HEADS)
    await_inputs()
    end = tl.load(kv_lens + query)
    if end <= count:
        return
    pages = table + tl.load(request_slots + query) * table_width
    q_rows = tl.load(first_rows + query).to(tl.int64) * geo.group + heads
    main, rest = load_queries(q + q_rows * geo.dim, heads < geo.group, geo)
    gains = tl.load(weights + q_rows, heads < geo.group, other=0.0).to(tl.float32)
    scores += query.to(tl.int64) * table_width * geo.page_size

    for start in range(tl.program_id(1) * KEYS, end, tl.num_programs(1) * KEYS):
        tokens = start + tl.arange(0, KEYS)
        cached = k, k_scales, page_rows(pages, 0, start, end, KEYS, geo), tokens < end
        keys = load_cached(cached, geo.dim, 0, geo.main, geo.dim, main.dtype)
        logits = dot(keys, tl.trans(main), tl.zeros([KEYS, HEADS], tl.float32))
        if geo.rest > 0:
            keys = load_cached(cached, geo.dim, geo.main, geo.rest, geo.dim, main.dtype)
            logits = dot(keys, tl.trans(rest), logits)
        tl.store(scores + tokens, tl.sum(tl.maximum(logits, 0.0) * gains[None, :], 1), tokens < end)


@triton.jit
def _ranks(scores: tl.tensor, tokens: tl.tensor, end: tl.tensor) -> tl.tensor:
    # Masked by whole vectors, so that the loads are wide. A line is a whole number of pages.
    loaded = tl.load(scores + tokens, tokens < tl.cdiv(end, 16) * 16, other=0.0)
    return tl.where(tokens < end, sortable(loaded), LOWEST)


@triton.jit
def _listed_ranks(shortlist: tl.tuple, places: tl.tensor) -> tl.tuple:
    scores, listed, length = shortlist
    tokens = tl.load(listed + places, places < length, other=0)
    return tokens, tl.where(places < length, sortable(tl.load(scores + tokens)), LOWEST)


@triton.jit
def _append(out: tl.tensor, values: tl.tensor, picked: tl.tensor) -> tl.tensor:
    """Store the picked values in order, and return how many they are."""
    tl.store(out + tl.cumsum(picked.to(tl.int32), 0) - 1, values, picked)
    return tl.sum(picked.to(tl.int32), 0)


@triton.jit
def _threshold(
    held: tl.tensor,
    shortlist: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    reaching: tl.tensor,
    wanted: tl.tensor,
    slack: tl.tensor,
) -> tl.tuple:
    """Bisect for a rank that `wanted` reach, of those held and of the shortlist past them.

    Returns it, how many reach it, and, if ties put that over the slack, how many pass it.
    """
    TILE: tl.constexpr = held.shape[0]
    passing = 0
    while (low < high) & (reaching > wanted + slack):
        middle = middle_of(low, high)
        hits = (held >= middle).to(tl.int32)
        for start in range(TILE, shortlist[2], TILE):
            hits += (_listed_ranks(shortlist, start + tl.arange(0, TILE))[1] >= middle).to(tl.int32)
        at_middle = tl.sum(hits, 0)
        enough = at_middle >= wanted
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
        reaching = tl.where(enough, at_middle, reaching)
        passing = tl.where(enough, passing, at_middle)
    return low, reaching, passing


@triton.jit(do_not_specialize=["count", "table_width"])
def _top_tokens(
    scores: tl.tensor,
    listed: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    request_slots: tl.tensor,
    kv_lens: tl.tensor,
    kept: tl.tensor,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The scores outgrow the registers, so two passes first cut them down to a shortlist."""
    query, lanes = tl.program_id(0), tl.arange(0, TILE)
    await_inputs()
    end, wanted = tl.load(kv_lens + query), tl.load(kept + query)
    pages = table + tl.load(request_slots + query) * table_width
    line = query.to(tl.int64) * table_width * PAGE
    scores, listed, chosen = scores + line, listed + line, chosen + query * count

    # A rank that the best of `wanted` lanes reach is reached by as many tokens, and few more.
    best = tl.full([TILE], LOWEST, tl.int32)
    for start in range(0, end, TILE):
        best = tl.maximum(best, _ranks(scores, start + lanes, end))
    low, high, length = tl.full([], LOWEST + 1, tl.int32), tl.max(best, 0), 0
    low, _, _ = _threshold(best, (scores, listed, length), low, high, end, wanted, wanted // 4)
    for start in range(0, end, TILE):
        tokens = start + lanes
        length += _append(listed + length, tokens, _ranks(scores, tokens, end) >= low)
    tl.debug_barrier()

    shortlist = scores, listed, length
    held = _listed_ranks(shortlist, lanes)[1]
    low, reaching, passing = _threshold(held, shortlist, low, high, length, wanted, 0)
    ties = wanted - passing
    for start in range(0, length, TILE):
        tokens, ranks = _listed_ranks(shortlist, start + lanes)
        picked = ranks >= low
        if reaching > wanted:
            tied = (ranks == low).to(tl.int32)
            picked &= (tied == 0) | (tl.cumsum(tied, 0) <= ties)
            ties -= tl.sum(tied, 0)
        page = tl.load(pages + tokens // PAGE, picked)
        chosen += _append(chosen, page * PAGE + tokens % PAGE, picked)
