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
        window, softmax = self.cache.window, layer.softmax
        if spans.extend and spans.extend_ends is not None:
            last_tokens = replace(spans.extend, first_rows=spans.extend_ends)
            kernels.decode(q, kv, last_tokens, out, window=window, **softmax)
        elif spans.extend:
            self.extend(layer, q, kv, spans.extend, out)
        if spans.short:
            kernels.short_pass(q, kv, spans.short, out, window=window, **softmax)
        for single_tokens in filter(None, (spans.dense, spans.sparse)):
            kernels.decode(q, kv, single_tokens, out, window=window, **softmax)
        return out
