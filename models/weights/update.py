"""New values for a loaded model: all are checked, and only then written."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import ADAPTER_ADVICE
from ..errors import CheckpointError
from ..names import Names
from ..ranks import Ranks
from .destinations import Destinations, Entry
from .tensors import FLOATS, Index, NamedTensors, Offer, Tensors, some_of, type_name

Pairs = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
# The type and shape of each entry that an update has, by the loader's names.
Manifest = dict[str, tuple[torch.dtype, tuple[int, ...]]]

# PEFT's wrapper, the modules that it puts into a model, and their tensors.
PEFT_NAME = re.compile(r"^base_model\.|\.(base_layer|lora_\w+|modules_to_save|original_module)\b")


class GivenTensors(NamedTensors):
    def __init__(self, pairs: Pairs, names: Names, device: torch.device) -> None:
        super().__init__(_offers(pairs), names, device)
        if self.repeated:
            raise CheckpointError(f"tensor {self.repeated[0]} is given twice")


class BroadcastTensors(Tensors):
    """Rank 0's tensors on every rank, one at a time. Each read is a collective."""

    def __init__(
        self, manifest: Manifest, source: Tensors | None, ranks: Ranks, device: torch.device
    ) -> None:
        """source: on rank 0 only"""
        self._manifest, self._source, self._ranks, self._device = manifest, source, ranks, device

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._manifest[name][0] if name in self._manifest else None

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._manifest[name][1]

    def read(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, part: Index = ()
    ) -> Tensor:
        if self._source:
            whole = self._source.read(name, shape, dtype)
        else:
            whole = torch.empty(shape, dtype=dtype, device=self._device)
        self._ranks.broadcast(whole)
        return whole[part].contiguous()


def checked_manifest(tensors: NamedTensors, destinations: Destinations, layers: int) -> Manifest:
    """Raises CheckpointError unless every tensor can be written just as a load would hold it."""
    if adapted := [*filter(PEFT_NAME.search, tensors.unused(layers, but=destinations.unused))]:
        raise CheckpointError(
            f"tensor {adapted[0]} is named as in a model with a PEFT adapter; {ADAPTER_ADVICE}"
        )
    if packed := sorted(filter(tensors.dtype_of, destinations.packed)):
        raise CheckpointError(
            f"the model was loaded from 4-bit matrices, which cannot be updated: {some_of(packed)}"
        )
    for alias, name in destinations.aliases.items():
        tensors.tie(alias, name)
    manifest, absent = {}, []
    for entries, *_ in destinations.each:
        found = {entry.name: dtype for entry in entries if (dtype := _checked(entry, tensors))}
        missing = [entry.name for entry in entries if entry.name not in found]
        if found and missing:
            raise CheckpointError(f"tensor {next(iter(found))} must come with {missing[0]}")
        manifest |= {name: (dtype, tensors.shape_of(name)) for name, dtype in found.items()}
        absent += missing
    if stack := tensors.stack_that_lacks(absent):
        raise CheckpointError(f"tensor {stack} holds fewer experts than the model has")
    if unknown := tensors.unused(layers, but=destinations.unused):
        raise CheckpointError(f"the model has no tensor named {some_of(unknown)}")
    return manifest


def _checked(entry: Entry, tensors: NamedTensors) -> torch.dtype | None:
    """The type that it is given in, or None if it is not given."""
    if (dtype := tensors.dtype_of(entry.name)) is None:
        return None
    tensors.claim(entry.name, entry.shape)
    if dtype not in ((entry.codes,) if entry.codes else FLOATS):
        held = f"{type_name(entry.codes)} codes" if entry.codes else "unquantised floating point"
        raise CheckpointError(
            f"tensor {entry.name} is {type_name(dtype)}, but the model was loaded from {held}"
        )
    return dtype


def _offers(pairs: Any) -> Iterator[Offer]:
    if not isinstance(pairs, Iterable):
        raise CheckpointError(
            f"expected (name, tensor) pairs, a mapping or a folder, got {type(pairs).__name__}"
        )
    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise CheckpointError(f"expected a (name, tensor) pair, got {type(pair).__name__}")
        name, given = pair
        tensor = given.detach() if isinstance(given, Tensor) else given
        if type(tensor) is not Tensor:  # a subclass may hold a shard, or codes
            raise CheckpointError(f"{name} must be a plain tensor, not {type(given).__name__}")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise CheckpointError(f"tensor {name} is sparse, or has no values")
        if not isinstance(pairs, Collection) and not isinstance(given, torch.nn.Parameter):
            # An iterator may make each tensor as it goes, and together they would fill the device.
            tensor = tensor.to("cpu", copy=True)
        yield Offer(name, tensor.shape, partial(Tensor.detach, tensor))
