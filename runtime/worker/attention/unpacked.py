"""Long spans over an FP8 cache, which is widened once for all their queries."""

from torch import Tensor

from ....kernels import fp8
from ....kernels.layout import PagedKV
from ....models.batch import Query
from ....models.layers.attention import Attention
from .backend import HostStep, Spans, StackedBackend
from .bundles import bundles_of


class UnpackedBackend(StackedBackend):
    def prepare(self, step: HostStep) -> None:
        super().prepare(step)
        self._bundles = bundles_of(step, self.cache)

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        if not self._bundles or spans.extend_ends is not None:
            return self.below.forward(layer, query, spans)
        q, kv = query.q, self.cache.kv(layer.index)
        out = self.below.forward(layer, query, spans._replace(extend=None))
        for bundle in self._bundles:
            k = fp8.cached(kv.k, kv.k_scales, bundle.pages, q.dtype)
            v = fp8.cached(kv.v, kv.v_scales, bundle.pages, q.dtype)
            self.extend(layer, q, PagedKV(k, v, bundle.table), bundle.queries, out)
        return out
