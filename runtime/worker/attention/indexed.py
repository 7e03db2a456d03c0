"""One pass of a model whose own indexer picks the tokens that each query sees."""

import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries, Selection

SCORED_QUERIES = 256  # at a time: each has a line of scores as long as the context


class TokenChoice:
    """Every token of the pass is a query of its own, so prefill and decoding are the same here."""

    def __init__(
        self, kernels: Kernels, request_slots: Tensor, positions: Tensor, count: int
    ) -> None:
        """request_slots and positions [T] int32; `count` tokens are chosen for each."""
        self._kernels, self._count = kernels, count
        rows = torch.arange(len(request_slots), dtype=torch.int32, device=request_slots.device)
        lengths = positions + 1
        columns = (rows, torch.ones_like(rows), request_slots, lengths, lengths.clamp(max=count))
        self._chunks = [
            (Queries(first_rows, ones, own_slots, kv_lens, longest=1), kept)
            for first_rows, ones, own_slots, kv_lens, kept in zip(
                *(column.split(SCORED_QUERIES) for column in columns), strict=True
            )
        ]
        self._chosen: list[Selection] = []

    def choose(self, keys: PagedKV, q: Tensor, weights: Tensor) -> None:
        self._chosen = []
        for queries, kept in self._chunks:
            scores = self._kernels.score_tokens(q, weights, keys, queries, self._count)
            self._chosen.append(self._kernels.top_tokens(scores, keys, queries, kept, self._count))

    def attend(self, kv: PagedKV, q: Tensor, scale: float) -> Tensor:
        """All cache tensors share their slots, so a choice holds for any layer."""
        out = q.new_empty(*q.shape[:2], kv.v.shape[3])
        for (queries, _), chosen in zip(self._chunks, self._chosen, strict=True):
            self._kernels.sparse_decode(q, kv, queries, out, scale, chosen)
        return out
