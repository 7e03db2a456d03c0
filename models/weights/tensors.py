"""Where tensors come from: safetensors files, or a seeded generator."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import CheckpointError
from ..names import IDLE_TENSORS, WRAPPER_ROOTS, Names

Index = tuple[slice, ...]  # of the leading dimensions
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)


class Tensors(ABC):
    """Gives a part of the tensor of a name and a shape, on the device."""

    @abstractmethod
    def dtype_of(self, name: str) -> torch.dtype | None:
        """None if no tensor of that name is stored."""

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


class _Place(NamedTuple):
    file: safe_open
    name: str  # as it is stored
    part: tuple[int | slice, ...] = ()  # of one expert's matrix, in a tensor of them all


class StoredTensors(Tensors):
    def __init__(self, files: Sequence[Path], names: Names, device: torch.device) -> None:
        self._names, self._device = names, device
        self._places: dict[str, _Place] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise CheckpointError(f"{path.name} is damaged or incomplete: {error}") from None
            for stored in file.keys():  # noqa: SIM118
                self._places |= {self._key(name): at for name, at in self._within(file, stored)}
        self._unread = set(self._places)

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._mapped(name).dtype if self._key(name) in self._places else None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        tensor = self._mapped(name)
        self._unread.discard(self._key(name))
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        if tensor.dtype not in (*FLOATS, dtype):
            kind = str(tensor.dtype).removeprefix("torch.")
            raise CheckpointError(f"tensor {name} is stored as {kind}, which is not supported")
        # A copy even on the CPU: the mapped file may be unaligned, and may change under us.
        contiguous = torch.contiguous_format
        return tensor[part].to(self._device, dtype, copy=True, memory_format=contiguous)

    def unused(self, layers: int) -> list[str]:
        def is_draft(key: str) -> bool:
            layer = re.match(rf"{self._names.layer}\.(\d+)\.", key)
            return bool(self._names.draft_layers and layer and int(layer[1]) >= layers)

        names = {self._places[key].name for key in self._unread if not is_draft(key)}
        return sorted(name for name in names if not IDLE_TENSORS.search(name))

    def _within(self, file: safe_open, stored: str) -> Iterator[tuple[str, _Place]]:
        """Experts that are fused, as [experts, outputs, inputs], get the names of separate ones."""
        block, _, kind = stored.rpartition(".experts.")
        names = self._names.experts
        modules = {"gate_up_proj": names.up, "down_proj": (names.down,)}.get(kind)
        if not modules or len(shape := file.get_slice(stored).get_shape()) != 3:
            yield stored, _Place(file, stored)
            return
        edges = [shape[1] * part // len(modules) for part in range(len(modules) + 1)]
        for expert in range(shape[0]):
            for module, rows in zip(modules, map(slice, edges, edges[1:]), strict=True):
                name = f"{block}.experts.{expert}.{module}.weight"
                yield name, _Place(file, stored, (expert, rows))

    def _mapped(self, name: str) -> Tensor:
        """A view of the file, of which nothing is read yet."""
        if (key := self._key(name)) not in self._places:
            raise CheckpointError(f"tensor {name} is missing")
        place = self._places[key]
        return place.file.get_tensor(place.name)[place.part]

    def _key(self, name: str) -> str:
        """The same for every spelling of a name."""
        for root in (*WRAPPER_ROOTS, self._names.root):
            name = name.removeprefix(root)
        name = name.replace(f".{self._names.experts.block}.", ".mlp.")
        return name.replace(self._names.head, "lm_head")


class RandomTensors(Tensors):
    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(0)

    def dtype_of(self, name: str) -> torch.dtype | None:
        return None

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=dtype)
        is_norm = len(shape) == 1 and name.endswith(".weight")
        whole = tensor.fill_(1) if is_norm else tensor.normal_(std=0.02, generator=self._generator)
        return whole if whole[part].shape == shape else whole[part].clone()
