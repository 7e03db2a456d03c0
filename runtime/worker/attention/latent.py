"""Latent rows, read in whichever form is cheaper for each span."""

import numpy as np
import torch
from torch import Tensor

from ....kernels import fp8
from ....kernels.layout import PagedKV
from ....models.batch import Query
from ....models.layers.attention import Attention
from ....models.layers.latent import LatentAttention
from ....models.spec import LatentAttentionSpec
from ..streams import upload
from .backend import AttentionBackend, HostStep, Spans, StackedBackend
from .bundles import Bundle, bundles_of

MOST_HEADS = 8  # expanded at once


def expanded_channels(spec: LatentAttentionSpec) -> int:
    return _heads_at_once(spec.heads) * (spec.query_dim + spec.value_dim)


class LatentBackend(StackedBackend):
    """Long spans expand the rows to each head's keys and values. The others go below, absorbed."""

    def __init__(self, below: AttentionBackend, expands: bool) -> None:
        super().__init__(below)
        self._expands = expands
        self._bundles: list[Bundle] = []

    def prepare(self, step: HostStep) -> None:
        super().prepare(step)
        self._bundles = bundles_of(step, self.cache) if self._expands else []
        if self._bundles:
            spans, long = step.packer.spans, step.packer.spans_of("extend")
            others = np.isin(spans.first_rows, long.first_rows, invert=True).repeat(spans.counts)
            rows = others.nonzero()[0]
            self._other_rows = upload(rows, self.cache.table.device)
            self._others_end = int(rows.max(initial=-1)) + 1

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        if not self._bundles:
            return self._absorbed(layer, query, spans)
        assert isinstance(layer, LatentAttention)
        out = self._expanded(layer, query.q)
        if self._others_end:
            others = Query(query.q[: self._others_end]), spans._replace(extend=None)
            out[self._other_rows] = self._absorbed(layer, *others)[self._other_rows]
        return out

    def _absorbed(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        return layer.emit(self.below.forward(layer, query._replace(q=layer.absorb(query.q)), spans))

    def _expanded(self, layer: LatentAttention, q: Tensor) -> Tensor:
        kv, count = self.cache.kv(layer.index), _heads_at_once(q.shape[1])
        slices = [slice(first, first + count) for first in range(0, q.shape[1], count)]
        outs = q.new_empty(len(slices), len(q), count, layer.value_dim)
        for bundle in self._bundles:
            rows = fp8.cached(kv.k, kv.k_scales, bundle.pages, q.dtype)
            for heads, out in zip(slices, outs, strict=True):
                own, expanded = q[:, heads].contiguous(), layer.expand(rows, heads)
                copy = PagedKV(*expanded, bundle.table)
                self.extend(layer, own, copy, bundle.queries, out)
        return torch.cat(outs.unbind(), 1)


def _heads_at_once(heads: int) -> int:
    """A divisor, so that every slice of heads has the same kernel."""
    return max(count for count in range(1, MOST_HEADS + 1) if heads % count == 0)
