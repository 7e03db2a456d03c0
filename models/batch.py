"""What a model and the runtime know of each other."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.layout import Norm


@dataclass(frozen=True, slots=True)
class CacheTensor:
    """One kind of cache entry. All cache tensors of all layers are indexed by the same page id."""

    name: str
    heads: int
    width: int
    tokens_per_entry: int = 1
    dtype: torch.dtype | None = None  # None: the model's
    layers: int | None = None  # None: all


class LatentForms(Protocol):
    """The two ways of attending to latent rows; `layers.latent.Forms` states their shapes."""

    value_dim: int

    def expand(self, rows: Tensor, heads: slice) -> tuple[Tensor, Tensor]: ...

    def absorb(self, q: Tensor) -> Tensor: ...

    def emit(self, latents: Tensor) -> Tensor: ...


class Reader(Protocol):
    """Holds the cache for one pass, and decides which entries each query sees."""

    def write(
        self, layer: int, qkv: Tensor, angles: Tensor | None, head_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Cache the keys and values of qkv [T, Hq + 2 * Hkv, D]; return queries [T, Hq, D]."""
        ...

    def attend(
        self, layer: int, q: Tensor, scale: float, window: int | None, is_last: bool
    ) -> Tensor:
        """[T, Hq, Dv]. Padding rows hold anything; in the last layer, so may all but logit rows."""
        ...

    def write_row(
        self, tensor: str, layer: int, q: Tensor, row: Tensor, norm: Norm, angles: Tensor
    ) -> None:
        """Cache a row [T, W] that all heads share, and rotate its queries [T, H, D] in place."""
        ...

    def choose_tokens(self, indexer: int, q: Tensor, weights: Tensor) -> None:
        """Until the next call, `attend_latent` sees only the tokens that this indexer picks."""
        ...

    def attend_latent(
        self, layer: int, q: Tensor, forms: LatentForms, scale: float, is_last: bool
    ) -> Tensor:
        """As `attend`, over latent rows, in whichever form is cheaper for each span."""
        ...


@dataclass(frozen=True, slots=True)
class Batch:
    """One forward pass: T tokens of several sequences, packed end to end."""

    tokens: Tensor  # [T] int32
    positions: Tensor  # [T] int32, place in the text
    logit_rows: Tensor  # [R] int32, rows that need logits; none when only rectifying
    reader: Reader
