"""How one pass writes and reads the cache."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Norm, Queries, Selection
from ...models.batch import Plane
from ...models.config import DecoderConfig
from ..settings import Sparsity
from .cache import Cache


class Selector(Protocol):
    """Chooses the blocks of a sparse read, from summaries that it keeps in planes of its own."""

    planes: list[Plane]

    def summarize(self, cache: Cache, seats: Tensor, blocks: Tensor) -> None:
        """Rebuild, in every layer, the summary of each whole block blocks[i] of seats[i]."""
        ...

    def select(
        self, cache: Cache, layer: int, q: Tensor, queries: Queries, kept: Tensor
    ) -> Selection: ...


class MinMaxSelector:
    """Scores a block by the most that any key within its channels' ranges could score."""

    def __init__(self, config: DecoderConfig, sparsity: Sparsity, kernels: Kernels) -> None:
        self.planes = [Plane("bounds", config.kv_heads, 2 * config.head_dim, sparsity.block_size)]
        self._sparsity = sparsity
        self._kernels = kernels

    def summarize(self, cache: Cache, seats: Tensor, blocks: Tensor) -> None:
        planes = cache.planes
        self._kernels.summarize_blocks(planes["k"], planes["bounds"], cache.table, seats, blocks)

    def select(
        self, cache: Cache, layer: int, q: Tensor, queries: Queries, kept: Tensor
    ) -> Selection:
        kv, sparsity = cache.layers[layer], self._sparsity
        scores = self._kernels.score_blocks(q, kv, cache.planes["bounds"][layer], queries)
        forced = sparsity.sink_blocks, sparsity.local_blocks
        return self._kernels.top_blocks(scores, kv, queries, kept, sparsity.block_size, *forced)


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
    extend_ends: Tensor  # [len(extend)] int32, each span's last row: no other has logits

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
        if self.extend and is_last:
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
            selection = self.selector.select(self.cache, layer, q, self.sparse, self.kept)
            kernels.sparse_decode(q, kv, self.sparse, out, scale, selection)
        return out
