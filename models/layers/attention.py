"""What every kind of attention layer shows to the decoder and to the runtime's back ends."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..batch import CacheAccess, Query
from ..rope import Rotation
from ..spec import MixerSpec
from ..weights.format import Product, Size
from ..weights.loader import Loader


class Attention(ABC):
    out: Product
    sizes: list[Size]  # of its matrices

    def __init__(self, load: Loader, spec: MixerSpec, index: int) -> None:
        self.index, self.scale, self.logit_cap = index, spec.scale, spec.logit_cap
        self.rope = spec.rope
        self._kernels, self._ranks = load.kernels, load.ranks
        self._head_copies = max(1, load.ranks.size // spec.kv_heads)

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
