"""An attention back end is one way of reading the cache.

Each cache group gets a stack of them at load. A back end serves the spans that concern it and hands
the others to the one below, which it knows only by this interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries
from ....models.batch import Query
from ....models.layers.attention import Attention
from ..cache import GroupCache
from ..packing import Packer
from ..shape import Shape


class HostStep(NamedTuple):
    """A step that is about to be launched."""

    packer: Packer
    shape: Shape  # as it will run
    is_replayable: bool  # so what `forward` launches depends on the shape and the variants alone
    timed: Callable[[Callable[[], None]], None]  # runs device work that counts as the mode's upkeep
    variants: list[str]  # a back end names here any other course that `forward` will take
    # [2] int64, in a step with sparse prefill: it adds the blocks skipped, and out of how many
    skipped_blocks: Tensor | None = None


class Spans(NamedTuple):
    """A step's spans on the device, as one group sees them. An empty kind is None."""

    dense: Queries | None
    sparse: Queries | None
    extend: Queries | None
    short: Queries | None
    kept: Tensor  # [len(sparse)] int32, the blocks that each may read
    request_slots: Tensor  # [T] int32
    positions: Tensor  # [T] int32
    # [len(extend)] int32, each span's last row; given if no other row's output is wanted
    extend_ends: Tensor | None = None


class AttentionBackend(ABC):
    keeps_queries = False  # so `observe` must see those of every row

    def __init__(self, kernels: Kernels, cache: GroupCache) -> None:
        self.kernels, self.cache = kernels, cache

    def prepare(self, step: HostStep) -> None:  # noqa: B027
        """On the host, before every step. It may queue device work, which no graph holds."""

    def observe(self, layer: Attention, query: Query) -> None:  # noqa: B027
        """Sees each layer's queries as the layer made them, whether or not `forward` follows."""

    @abstractmethod
    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        """[T, Hq, Dv], with anything in the rows of no span. It never waits for the device."""

    def extend(
        self, layer: Attention, q: Tensor, kv: PagedKV, queries: Queries, out: Tensor
    ) -> None:
        """Serves long spans over `kv`, which may be a copy that a back end above has made."""
        self.kernels.extend(q, kv, queries, out, window=self.cache.window, **layer.softmax)


class StackedBackend(AttentionBackend):
    def __init__(self, below: AttentionBackend) -> None:
        super().__init__(below.kernels, below.cache)
        self.below = below
        self.keeps_queries |= below.keeps_queries

    def prepare(self, step: HostStep) -> None:
        self.below.prepare(step)

    def observe(self, layer: Attention, query: Query) -> None:
        self.below.observe(layer, query)

    def extend(
        self, layer: Attention, q: Tensor, kv: PagedKV, queries: Queries, out: Tensor
    ) -> None:
        self.below.extend(layer, q, kv, queries, out)
