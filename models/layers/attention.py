"""What every kind of attention layer shows to the decoder and to the runtime's back ends."""

from abc import abstractmethod
from typing import TypedDict

from torch import Tensor

from ..batch import Batch, CacheAccess, Query
from ..rope import Rotation
from ..spec import AttentionSpec, LatentAttentionSpec
from ..weights.loader import Loader
from .mixer import Mixer


class Softmax(TypedDict):
    """A layer's options, as keywords of the attention kernels."""

    scale: float
    cap: float | None
    sinks: Tensor | None  # [Hq] float32; if a row is attended in parts, only one may count them


class Attention(Mixer):
    group_sinks: Tensor | None = None  # of the heads that `whole_groups` gives

    def __init__(self, load: Loader, spec: AttentionSpec | LatentAttentionSpec, index: int) -> None:
        self.index, self.rope = index, spec.rope
        self.softmax = Softmax(scale=spec.scale, cap=spec.logit_cap, sinks=None)
        self._kernels, self._ranks = load.kernels, load.ranks
        self._head_copies = max(1, load.ranks.size // spec.kv_heads)

    def forward(
        self, x: Tensor, rotation: Rotation | None, batch: Batch, is_last: bool
    ) -> Tensor | None:
        query = self.write(x, rotation, batch.cache)
        batch.cache.observe(self, query)
        if is_last and len(batch.logit_rows) == 0:
            return None
        attended = batch.cache.attend(self, query, is_last).flatten(1)
        return attended if query.gates is None else self._kernels.gate_heads(attended, query.gates)

    @abstractmethod
    def write(self, x: Tensor, rotation: Rotation | None, cache: CacheAccess) -> Query:
        """Cache the entries of x [T, hidden], and return its queries."""

    def absorb(self, q: Tensor) -> Tensor:
        """Queries [T, Hq, D] in the form that multiplies cached keys."""
        return q

    def emit(self, attended: Tensor) -> Tensor:
        """What `out` takes, from sums [T, Hq, Dv] of cached values."""
        return attended

    def whole_groups(self, q: Tensor) -> Tensor:
        """Queries [..., Hq, D] with those of the ranks that cache the same KV head.

        A group chooses what it reads together, however the ranks divide it.
        """
        return self._ranks.joined(q, -2, self._head_copies)
