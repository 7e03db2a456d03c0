"""How one pass writes and reads the cache."""

from dataclasses import dataclass, replace

from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Norm, Queries
from .cache import Cache
from .selectors import Selector


@dataclass(frozen=True, slots=True)
class PagedReader:
    """Sends each group of a step's spans to its kernel. An empty group is None."""

    kernels: Kernels
    cache: Cache
    selector: Selector | None
    slots: Tensor  # [T] int32, where each token is cached
    dense: Queries | None
    sparse: Queries | None
    extend: Queries | None
    short: Queries | None
    kept: Tensor  # [len(sparse)] int32
    extend_ends: Tensor | None  # [len(extend)] int32, each span's last row, if no other has logits

    def write(
        self, layer: int, qkv: Tensor, angles: Tensor | None, head_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        kv = self.cache.layers[layer]
        return self.kernels.rotate_and_cache(qkv, kv, self.slots, angles, head_norms)

    def attend(
        self, layer: int, q: Tensor, scale: float, window: int | None, is_last: bool
    ) -> Tensor:
        kernels, kv = self.kernels, self.cache.layers[layer]
        out = q.new_empty(*q.shape[:2], kv.v.shape[3])
        if self.extend and is_last and self.extend_ends is not None:
            kernels.decode(
                q, kv, replace(self.extend, first_rows=self.extend_ends), out, scale, window
            )
        elif self.extend:
            kernels.extend(q, kv, self.extend, out, scale, window)
        if self.short:
            kernels.short_pass(q, kv, self.short, out, scale, window)
        if self.dense:
            kernels.decode(q, kv, self.dense, out, scale, window)
        if self.sparse and window:
            kernels.decode(q, kv, self.sparse, out, scale, window)
        elif self.sparse:
            assert self.selector, "a policy that reads sparsely comes with a selector"
            scores = self.selector.score(self.cache, layer, q, self.sparse, scale)
            layout = self.selector.sparsity.block_layout
            selection = kernels.top_blocks(scores, kv, self.sparse, self.kept, *layout)
            kernels.sparse_decode(q, kv, self.sparse, out, scale, selection)
        return out
