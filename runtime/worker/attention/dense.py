"""Every query reads all that its layer can see. It serves whatever spans reach it."""

from dataclasses import replace

from torch import Tensor

from ....models.batch import Query
from ....models.layers.attention import Attention
from .backend import AttentionBackend, Spans


class DenseBackend(AttentionBackend):
    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        kernels, q, kv = self.kernels, query.q, self.cache.kv(layer.index)
        out = q.new_empty(*q.shape[:2], kv.v.shape[3])
        softmax = layer.scale, self.cache.window, layer.logit_cap
        if spans.extend and spans.extend_ends is not None:
            last_tokens = replace(spans.extend, first_rows=spans.extend_ends)
            kernels.decode(q, kv, last_tokens, out, *softmax)
        elif spans.extend:
            kernels.extend(q, kv, spans.extend, out, *softmax)
        if spans.short:
            kernels.short_pass(q, kv, spans.short, out, *softmax)
        for single_tokens in filter(None, (spans.dense, spans.sparse)):
            kernels.decode(q, kv, single_tokens, out, *softmax)
        return out
