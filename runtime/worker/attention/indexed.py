"""The model's own indexer picks the tokens that each query sees."""

import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries, Selection
from ....models.batch import Query
from ....models.layers.attention import Attention
from ..cache import GroupCache
from .backend import AttentionBackend, Spans

SCORED_QUERIES = 256  # at a time: each has a line of scores as long as the context


def scoring_bytes(max_len: int) -> int:
    return 3 * SCORED_QUERIES * max_len * torch.float32.itemsize


class IndexedBackend(AttentionBackend):
    """Every token of a pass is a query of its own, so prefill and decoding are the same here."""

    def __init__(self, kernels: Kernels, cache: GroupCache, top_tokens: int) -> None:
        super().__init__(kernels, cache)
        self._count = top_tokens

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        if layer.index == self.cache.layers[0]:
            self._chunks = self._split(spans)
        if query.indexer:  # a group's layers share their slots, so the choice holds for later ones
            keys = self.cache.kv(layer.index, "index")
            self._chosen = [self._choose(keys, *query.indexer, *chunk) for chunk in self._chunks]
        q, kv = query.q, self.cache.kv(layer.index)
        out = q.new_empty(*q.shape[:2], kv.v.shape[3])
        for (queries, _), chosen in zip(self._chunks, self._chosen, strict=True):
            self.kernels.sparse_decode(q, kv, queries, out, selection=chosen, **layer.softmax)
        return out

    def _split(self, spans: Spans) -> list[tuple[Queries, Tensor]]:
        """Runs of the tokens, each with how many tokens they keep."""
        lengths = spans.positions + 1
        rows = torch.arange(len(lengths), dtype=torch.int32, device=lengths.device)
        kept = lengths.clamp(max=self._count)
        columns = rows, torch.ones_like(rows), spans.request_slots, lengths, kept
        runs = zip(*(column.split(SCORED_QUERIES) for column in columns), strict=True)
        return [(Queries(*run[:4], longest=1), run[4]) for run in runs]

    def _choose(
        self, keys: PagedKV, q: Tensor, weights: Tensor, queries: Queries, kept: Tensor
    ) -> Selection:
        scores = self.kernels.score_tokens(q, weights, keys, queries, self._count)
        return self.kernels.top_tokens(scores, keys, queries, kept, self._count)
