"""What a model and the runtime know of each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from ..kernels.delta_layout import DeltaInputs
from ..kernels.layout import PagedKV

if TYPE_CHECKING:
    from .layers.attention import Attention
    from .layers.delta_net import GatedDeltaNet


class Query(NamedTuple):
    """What a layer asks of its cache."""

    q: Tensor  # [T, Hq, D], rotated
    indexer: tuple[Tensor, Tensor] | None = None  # its queries, and their heads' weights
    gates: Tensor | None = None  # [T, Hq * Dv], whose sigmoid will scale the answer


class CacheAccess(Protocol):
    """The cache during one pass. It decides where tokens go, and which entries each query sees."""

    @property
    def keeps_queries(self) -> bool:
        """Whether `observe` needs those of rows whose outputs nobody wants."""
        ...

    def destination(self, layer: int, keys: str = "k") -> tuple[PagedKV, Tensor]:
        """The layer's cache, or its indexer's, and the slot [T] int32 of each token."""
        ...

    def observe(self, layer: "Attention", query: Query) -> None:
        """Every layer shows its queries, even the last of a pass in which none is answered."""
        ...

    def attend(self, layer: "Attention", query: Query, is_last: bool) -> Tensor:
        """[T, Hq, Dv]. Padding rows hold anything; in the last layer, so may all but logit rows."""
        ...

    def recur(self, layer: "GatedDeltaNet", inputs: DeltaInputs) -> Tensor:
        """Carry each sequence's state past its tokens. Returns their outputs [T, Hv, V]."""
        ...

    def of_rows(self, logit_rows: Tensor) -> "CacheAccess":
        """One whose `attend` takes and gives these rows alone."""
        ...


@dataclass(frozen=True, slots=True)
class Batch:
    """One forward pass: T tokens of several sequences, packed end to end."""

    tokens: Tensor  # [T] int32
    positions: Tensor  # [T] int32, place in the text
    adapters: Tensor  # [T] int32, the number of each token's LoRA adapter
    logit_rows: Tensor  # [R] int32, rows that need logits; none when only rectifying
    cache: CacheAccess

    def of_logit_rows(self) -> "Batch":
        """For the last layers, if they write no cache."""
        rows = self.logit_rows
        tokens, positions, adapters = (
            x.index_select(0, rows) for x in (self.tokens, self.positions, self.adapters)
        )
        every = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
        return Batch(tokens, positions, adapters, every, self.cache.of_rows(rows))
