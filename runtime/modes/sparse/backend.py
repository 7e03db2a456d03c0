"""A sparse span has its blocks scored, and attends to the best of them."""

import numpy as np
from torch import Tensor

from ....models.batch import Query
from ....models.layers.attention import Attention
from ...worker.attention.backend import AttentionBackend, HostStep, Spans, StackedBackend
from ...worker.streams import upload
from .policy import StaleBlocks
from .selectors import Selector, Stretches


class SparseBackend(StackedBackend):
    def __init__(self, below: AttentionBackend, selector: Selector) -> None:
        super().__init__(below)
        self._selector = selector

    def prepare(self, step: HostStep) -> None:
        super().prepare(step)
        if stale := [chore for chore in step.packer.plan.chores if isinstance(chore, StaleBlocks)]:
            self._selector.summarize(self.kernels, self.cache, self._stretches(stale))

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        out = self.below.forward(layer, query, spans._replace(sparse=None))
        if queries := spans.sparse:
            kernels, selector, kv = self.kernels, self._selector, self.cache.kv(layer.index)
            scores = selector.score(
                kernels, self.cache, layer, layer.whole_groups(query.q), queries
            )
            layout = selector.sparsity.block_layout
            selection = kernels.top_blocks(scores, kv, queries, spans.kept, *layout)
            kernels.sparse_decode(query.q, kv, queries, out, selection=selection, **layer.softmax)
        return out

    def _stretches(self, stale: list[StaleBlocks]) -> Stretches:
        """Every stretch that holds one of these blocks."""
        size, stretch = self._selector.sparsity.block_size, self._selector.stretch
        rows = [(slot, blocks.start * size, blocks.stop * size) for slot, blocks in stale]
        slots, starts, ends = np.array(rows).T
        firsts, stops = starts // stretch, -(-ends // stretch)
        counts = stops - firsts
        numbers = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
        columns = slots.repeat(counts), numbers, ends.repeat(counts)
        return Stretches(*(upload(x.astype(np.int32), self.cache.table.device) for x in columns))
