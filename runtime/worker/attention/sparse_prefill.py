"""Each head of a block of a long prompt's queries reads only the keys that weigh most for it."""

import numpy as np
import torch
from torch import Tensor

from ....kernels.layout import PagedKV, Queries
from ....kernels.prefill_layout import KEY_BLOCK, QUERY_BLOCK, SAMPLES, BlockRule
from ....models.batch import Query
from ....models.layers.attention import Attention
from ...config.settings import Prefill
from ...scheduler.scheduler import Limits
from ..streams import upload
from .backend import AttentionBackend, HostStep, Spans, StackedBackend


def choice_bytes(heads: int, limits: Limits, max_len: int) -> int:
    """Of a step's estimates, and of its lists of blocks."""
    blocks = limits.step_tokens // QUERY_BLOCK
    lines = blocks * SAMPLES + blocks + min(limits.max_seqs, limits.step_tokens // 2)
    return lines * heads * -(-max_len // KEY_BLOCK) * torch.float32.itemsize


class SparsePrefillBackend(StackedBackend):
    """In a step with sparse blocks it serves every long span, so that they share a launch."""

    def __init__(self, below: AttentionBackend, settings: Prefill) -> None:
        super().__init__(below)
        self._is_density = settings.prefill_density is not None
        self._share = settings.prefill_density or settings.sparse_prefill
        self._rule: BlockRule | None = None

    def prepare(self, step: HostStep) -> None:
        super().prepare(step)
        self._rule, packer = None, step.packer
        if step.skipped_blocks is None:
            return
        is_sparse = np.zeros(step.shape.tokens, np.bool_)
        for span, tokens in packer.plan.sparse_prefills:
            is_sparse[packer.spans.first_rows[span] :][:tokens] = True
        self._rule = BlockRule(
            upload(is_sparse, self.cache.table.device),
            self._share,
            self._is_density,
            context=int(packer.spans_of("extend").entries.max()),
            totals=step.skipped_blocks,
        )

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        if self._rule is None or not spans.extend or spans.extend_ends is not None:
            return self.below.forward(layer, query, spans)
        out = self.below.forward(layer, query, spans._replace(extend=None))
        self.extend(layer, query.q, self.cache.kv(layer.index), spans.extend, out)
        return out

    def extend(
        self, layer: Attention, q: Tensor, kv: PagedKV, queries: Queries, out: Tensor
    ) -> None:
        if self._rule is None:
            return self.below.extend(layer, q, kv, queries, out)
        scale, cap = layer.softmax["scale"], layer.softmax["cap"]
        chosen = self.kernels.choose_key_blocks(q, kv, queries, self._rule, scale, cap)
        self.kernels.sparse_extend(q, kv, queries, out, chosen=chosen, **layer.softmax)
