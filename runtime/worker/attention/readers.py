"""How one pass writes and reads the cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import Norm, Queries
from ....models.batch import LatentForms
from ...modes.evict.evictor import Evictor
from ...modes.sparse.selectors import Selector
from ..cache import Cache
from .indexed import TokenChoice
from .unpacked import Unpacker


@dataclass(frozen=True, slots=True)
class PagedReader:
    """Sends each group of a step's spans to its kernel. An empty group is None."""

    kernels: Kernels
    cache: Cache
    selector: Selector | None
    whole_groups: Callable[[Tensor], Tensor]  # `Decoder.whole_groups`
    slots: Tensor  # [T] int32, where each token is cached
    dense: Queries | None
    sparse: Queries | None
    extend: Queries | None
    short: Queries | None
    kept: Tensor  # [len(sparse)] int32
    extend_ends: Tensor | None  # [len(extend)] int32, each span's last row, if no other has logits
    unpacker: Unpacker | None  # serves `extend`, if the cache is compressed and no graph is in use
    choice: TokenChoice | None  # serves every group, if the model has an indexer
    evictor: Evictor | None
    places: Tensor  # [T] int32, of each token's query among the evictor's latest
    over_host: tuple[slice, Queries] | None  # a span that also attends to the evictor's host cache

    def write(
        self, layer: int, qkv: Tensor, angles: Tensor | None, head_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        kv = self.cache.layers[layer]
        q = self.kernels.rotate_and_cache(qkv, kv, self.slots, angles, head_norms)
        self._remember(layer, q)
        return q

    def attend(
        self, layer: int, q: Tensor, scale: float, window: int | None, is_last: bool
    ) -> Tensor:
        kernels, kv = self.kernels, self.cache.layers[layer]
        out = q.new_empty(*q.shape[:2], kv.v.shape[3])
        if self.extend and is_last and self.extend_ends is not None:
            kernels.decode(
                q, kv, replace(self.extend, first_rows=self.extend_ends), out, scale, window
            )
        elif self.extend and self.unpacker:
            self.unpacker.attend(kv, q, out, scale, window)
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
            scores = self.selector.score(
                self.cache, layer, self.whole_groups(q), self.sparse, scale
            )
            layout = self.selector.sparsity.block_layout
            selection = kernels.top_blocks(scores, kv, self.sparse, self.kept, *layout)
            kernels.sparse_decode(q, kv, self.sparse, out, scale, selection)
        if self.evictor and self.over_host:
            rows, span = self.over_host
            out[rows] = self.evictor.host.attend(layer, q, span, scale)
        return out

    def write_row(
        self, tensor: str, layer: int, q: Tensor, row: Tensor, norm: Norm, angles: Tensor
    ) -> None:
        kv = (self.cache.indexers if tensor == "index" else self.cache.layers)[layer]
        self.kernels.rotate_and_cache_row(q, row, norm, kv, self.slots, angles)
        self._remember(layer, q)

    def choose_tokens(self, indexer: int, q: Tensor, weights: Tensor) -> None:
        assert self.choice, "a model with an indexer comes with a choice"
        self.choice.choose(self.cache.indexers[indexer], q, weights)

    def attend_latent(
        self, layer: int, q: Tensor, forms: LatentForms, scale: float, is_last: bool
    ) -> Tensor:
        kv, unpacker = self.cache.layers[layer], self.unpacker
        if self.choice:
            return forms.emit(self.choice.attend(kv, forms.absorb(q), scale))
        if not unpacker:
            return forms.emit(self.attend(layer, forms.absorb(q), scale, None, is_last))
        out = unpacker.attend_latent(kv, q, forms, scale)
        if unpacker.others_end:
            others = replace(self, extend=None, unpacker=None)
            absorbed = others.attend_latent(layer, q[: unpacker.others_end], forms, scale, is_last)
            out[unpacker.other_rows] = absorbed[unpacker.other_rows]
        return out

    def _remember(self, layer: int, q: Tensor) -> None:
        if self.evictor:
            self.kernels.remember_queries(q, self.places, self.evictor.ring[layer])
