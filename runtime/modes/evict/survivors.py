"""Which entries stay. A sequence here is one row in one layer, and each head chooses for itself."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries, ScoreState
from ...config.settings import Eviction

# Gives, each time that it is called, every chunk of the keys with the number of its first entry.
Chunks = Callable[[], Iterable[tuple[int, PagedKV]]]


def score_entries(
    kernels: Kernels,
    eviction: Eviction,
    q: Tensor,
    scales: Tensor,
    chunks: Chunks,
    entries: int,
    scores: Tensor,
) -> None:
    """Write the candidates' scores into [N, Hkv, at least `entries`], from q [N, W, Hq, D]."""
    candidates = eviction.candidates(entries)
    if eviction.evict_by == "age":
        scores[..., candidates.start : candidates.stop] = torch.arange(
            len(candidates), device=scores.device
        )
        return
    state = ScoreState.blank(
        q, scales, scores.shape[1], candidates, eviction.evict_pooling == "mean"
    )
    for read in (kernels.total_keys, kernels.weigh_keys):
        for first, kv in chunks():
            read(state, kv, first)
    kernels.blend_scores(state, scores, eviction.evict_mix, eviction.evict_smoothing)


def choose_survivors(
    kernels: Kernels,
    eviction: Eviction,
    q: Tensor,
    scales: Tensor,
    chunks: Chunks,
    entries: int,
    kv: PagedKV,
    borrowers: Iterable[tuple[Tensor, Tensor]] = (),
) -> Tensor:
    """[N, Hkv, survivors] int32, slots in text order, by the N lines of the table of `kv`.

    borrowers: `q` and `scales` of further layers that read these entries, whose scores are added
    """
    sequences, kv_heads, kept = len(q), kv.k.shape[1], eviction.survivors
    shape = sequences, kv_heads, kv.table.shape[1] * kv.page_size

    def scored(q: Tensor, scales: Tensor) -> Tensor:
        scores = scales.new_full(shape, torch.inf)  # which protects all but the candidates
        score_entries(kernels, eviction, q, scales, chunks, entries, scores)
        return scores

    scores = scored(q, scales)
    for borrower in borrowers:
        scores += scored(*borrower)
    lines = torch.arange(sequences * kv_heads, dtype=torch.int32, device=q.device)
    ones = torch.ones_like(lines)
    heads = Queries(lines, ones, lines // kv_heads, ones * entries, longest=1)
    chosen = kernels.top_tokens(scores.flatten(0, 1), kv, heads, ones * kept, kept)
    return chosen.blocks.view(sequences, kv_heads, kept)
