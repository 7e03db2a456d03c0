"""Scores for the entries of a bounded cache, and the copies that eviction makes."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import fp8
from ..layout import NORM_EPS, PagedKV, ScoreState

MOST_ELEMENTS = 1 << 22  # of keys or logits that are held at once


def remember_queries(q: Tensor, places: Tensor, ring: Tensor) -> None:
    is_kept = places > 0
    ring[places[is_kept]] = q[is_kept]


def total_keys(state: ScoreState, kv: PagedKV, first: int) -> None:
    for some, _, units, logits in _tiles(state, kv, first):
        peaks = torch.maximum(state.peaks[some], logits.amax(-1))
        state.masses[some] *= (state.peaks[some] - peaks).exp2()
        state.masses[some] += (logits - peaks[..., None]).exp2().sum(-1)
        state.peaks[some] = peaks
        state.directions[some] += units.sum(2)


def weigh_keys(state: ScoreState, kv: PagedKV, first: int) -> None:
    for some, places, units, logits in _tiles(state, kv, first):
        shares = (logits - state.peaks[some, ..., None]).exp2() / state.masses[some, ..., None]
        state.attention[some, :, places] = shares.mean(2)
        others = state.directions[some, :, None] - units
        state.likeness[some, :, places] = (units * others).sum(-1) / len(state.candidates)


def blend_scores(state: ScoreState, scores: Tensor, mix: float, smoothing: int) -> None:
    importance = F.max_pool1d(state.attention, smoothing, stride=1, padding=smoothing // 2)
    blended = mix * importance - (1 - mix) * state.likeness.softmax(-1)
    scores[..., state.candidates.start : state.candidates.stop] = blended


def move_entries(source: Tensor, slots: Tensor, first: int, target: Tensor, table: Tensor) -> None:
    pages, _, size, _ = source.shape
    for pages_to, own in zip(table, slots - first, strict=True):
        heads, entries = ((own >= 0) & (own < pages * size)).nonzero(as_tuple=True)
        old = own[heads, entries]
        moved = source[old // size, heads, old % size]
        target[pages_to[entries // size], heads, entries % size] = moved


def _tiles(
    state: ScoreState, kv: PagedKV, first: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """Sequences, places among the candidates, unit keys [n, Hkv, l, D], logits [n, Hkv, W, l]."""
    sequences, window, heads, dim = state.q.shape
    held, size, kv_heads = state.held_by(kv, first), kv.page_size, kv.k.shape[1]
    entries = max(1, MOST_ELEMENTS // max(kv_heads * dim, heads * window))
    together = max(1, entries // max(len(held), 1))
    for some in (slice(n, n + together) for n in range(0, sequences, together)):
        q = state.q[some].float().unflatten(2, (kv_heads, -1))
        scales = state.scales[some, None, None, None] * math.log2(math.e)
        for start in range(held.start, held.stop, entries):
            own = torch.arange(start, min(start + entries, held.stop), device=q.device) - first
            index = kv.table[some, own // size], slice(None), own % size
            keys = fp8.cached(kv.k, kv.k_scales, index, torch.float32).float().transpose(1, 2)
            logits = torch.einsum("nwhgd,nhld->nhgwl", q, keys)
            pooled = logits.mean(2) if state.pools_mean else logits.amax(2)
            place = start - state.candidates.start
            units = keys / (keys.norm(dim=-1, keepdim=True) + NORM_EPS)
            yield some, slice(place, place + len(own)), units, pooled * scales
