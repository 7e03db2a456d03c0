"""Where each tensor of a checkpoint went at load, so that new values can follow it there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .tensors import Index, Tensors

if TYPE_CHECKING:
    from .loader import Loader


class Entry(NamedTuple):
    """A tensor of a checkpoint, as the loader asked for it."""

    name: str
    shape: tuple[int, ...]
    codes: torch.dtype | None  # None for values, which may come in any floating-point type


class Destination(NamedTuple):
    """Memory on the device. Its entries are needed together, as codes are with their scales."""

    entries: tuple[Entry, ...]
    target: object  # the tensor or the product that holds it
    refill: Callable[["Loader"], None]  # reads them as at load, and writes in place


@dataclass
class Destinations:
    """Those of one rank's model. Every rank lists the same entries in the same order."""

    each: list[Destination] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # from a tied name to the one read
    unused: list[str] = field(default_factory=list)  # stored, and warned of at load
    packed: set[str] = field(default_factory=set)  # tensors of 4-bit matrices, and their `weight`s
    widened: list[str] = field(default_factory=list)  # 4-bit, but held unquantised


class NotedTensors(Tensors):
    """Notes what is read of other tensors."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.entries: list[Entry] = []

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._tensors.dtype_of(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._tensors.shape_of(name)

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        self.entries.append(Entry(name, shape, None))
        return self._tensors.read(name, shape, dtype, part)

    def read_stored(self, name: str, shape: tuple[int, ...], part: Index = ()) -> Tensor:
        self.entries.append(Entry(name, shape, self.dtype_of(name)))
        return self._tensors.read_stored(name, shape, part)
