"""Where tensors come from: safetensors files, a program, or a seeded generator."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from ..names import IDLE_TENSORS, WRAPPER_ROOTS, Names
from .stacks import Cut, unstacked

Index = tuple[slice, ...]  # of the leading dimensions
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)
NAMED_TENSORS = 5  # in a message


class Tensors(ABC):
    """Gives a part of the tensor of a name and a shape, on the device."""

    @abstractmethod
    def dtype_of(self, name: str) -> torch.dtype | None:
        """None if no tensor of that name is stored."""

    @abstractmethod
    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that `dtype_of` has found."""

    @abstractmethod
    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        """Floating-point values, converted to `dtype`."""

    def read_stored(self, name: str, shape: tuple[int, ...], part: Index = ()) -> Tensor:
        """Codes, in the type that `dtype_of` has told."""
        dtype = self.dtype_of(name)
        assert dtype, "a format asks for a tensor's type before it reads codes"
        return self.read(name, shape, dtype, part)

    def unused(self, layers: int) -> list[str]:
        """The stored tensors that were never read, but for those that no such model needs."""
        return []


class Offer(NamedTuple):
    """A tensor under the name that a file or a program has for it."""

    name: str
    shape: Sequence[int]
    view: Callable[[], Tensor]  # copies nothing


class _Place(NamedTuple):
    offer: Offer
    cut: Cut | None = None  # one expert's part, from a tensor of them all


class NamedTensors(Tensors):
    """Finds a tensor under any spelling of its name."""

    def __init__(self, offers: Iterable[Offer], names: Names, device: torch.device) -> None:
        self._names, self._device = names, device
        self._places: dict[str, _Place] = {}
        self._stacks: dict[str, str] = {}  # by the key of the first expert that each lacks
        self.repeated: list[str] = []  # of which the last counts
        for offer in offers:
            for name, place in self._within(offer):
                if (key := self._key(name)) in self._places:
                    self.repeated.append(offer.name)
                self._places[key] = place
        self._unread = set(self._places)

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._mapped(name).dtype if self._key(name) in self._places else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._mapped(name).shape)

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        tensor = self.claim(name, shape)
        if tensor.dtype not in (*FLOATS, dtype):
            kind = type_name(tensor.dtype)
            raise CheckpointError(f"tensor {name} is stored as {kind}, which is not supported")
        # A copy even on the CPU: the mapped file may be unaligned, and may change under us.
        contiguous = torch.contiguous_format
        return tensor[part].to(self._device, dtype, copy=True, memory_format=contiguous)

    def claim(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A view of the tensor, which must have this shape and now counts as used."""
        tensor = self._mapped(name)
        self._unread.discard(self._key(name))
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def tie(self, alias: str, name: str) -> None:
        """Let `alias` stand for `name`. If both are here, they must be equal."""
        if (key := self._key(alias)) not in self._places:
            return
        self._unread.discard(key)
        place = self._places.setdefault(self._key(name), self._places[key])
        one, other = place.offer.view(), self._mapped(alias)
        if place is not self._places[key] and not torch.equal(one, other.to(one)):
            raise CheckpointError(
                f"tensors {name} and {alias} differ, but the model holds them as one"
            )

    def stack_that_lacks(self, names: Iterable[str]) -> str | None:
        """A tensor of fused experts that ends just before one of these."""
        return next(filter(None, (self._stacks.get(self._key(name)) for name in names)), None)

    def unused(self, layers: int, but: Iterable[str] = ()) -> list[str]:
        def is_draft(key: str) -> bool:
            layer = re.match(rf"{self._names.layer}\.(\d+)\.", key)
            return bool(self._names.draft_layers and layer and int(layer[1]) >= layers)

        excused = set(map(self._key, but))
        names = {self._places[key].offer.name for key in self._unread if not is_draft(key)}
        needed = (name for name in names if not IDLE_TENSORS.search(name))
        return sorted(name for name in needed if self._key(name) not in excused)

    def _within(self, offer: Offer) -> list[tuple[str, _Place]]:
        """Experts that are fused get the names of separate ones."""
        parts = [*unstacked(offer.name, offer.shape, self._names.experts)]
        if not parts:
            return [(offer.name, _Place(offer))]
        lacked = parts[0][0].replace(".experts.0.", f".experts.{offer.shape[0]}.")
        self._stacks[self._key(lacked)] = offer.name
        return [(name, _Place(offer, cut)) for name, cut in parts]

    def _mapped(self, name: str) -> Tensor:
        """A view. If it is of a file, nothing is read yet."""
        if (key := self._key(name)) not in self._places:
            raise CheckpointError(f"tensor {name} is missing")
        place = self._places[key]
        return place.cut(place.offer.view()) if place.cut else place.offer.view()

    def _key(self, name: str) -> str:
        """The same for every spelling of a name."""
        for root in (*WRAPPER_ROOTS, self._names.root):
            name = name.removeprefix(root)
        name = name.replace(f".{self._names.experts.block}.", ".mlp.")
        return name.replace(self._names.head, "lm_head")


class StoredTensors(NamedTensors):
    def __init__(self, files: Sequence[Path], names: Names, device: torch.device) -> None:
        super().__init__((offer for path in files for offer in offers_in(path)), names, device)


class RandomTensors(Tensors):
    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def dtype_of(self, name: str) -> torch.dtype | None:
        return None

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise CheckpointError(f"tensor {name} is missing")

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=dtype)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        whole = tensor.fill_(1) if is_norm else tensor.normal_(std=0.02, generator=self._generator)
        return whole if whole[part].shape == shape else whole[part].clone()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def some_of(names: list[str]) -> str:
    more = len(names) - NAMED_TENSORS
    return ", ".join(names[:NAMED_TENSORS]) + (f" and {more:,} more" if more > 0 else "")


def offers_in(path: Path) -> Iterator[Offer]:
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from None
    for name in file.keys():  # noqa: SIM118
        yield Offer(name, file.get_slice(name).get_shape(), partial(file.get_tensor, name))
