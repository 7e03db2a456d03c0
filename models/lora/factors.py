"""An adapter's two matrices for each module, in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..names import Names
from ..weights.format import Shard
from ..weights.tensors import NamedTensors, Offer, offers_in, some_of
from .adapter import Adapter

ROOT, DOWN, UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


class Factors(NamedTuple):
    """In float32. A matrix changes by `up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the scale


class AdapterTensors:
    def __init__(self, adapter: Adapter, names: Names, device: torch.device) -> None:
        """device: on `meta`, only the file's header is read"""
        self._adapter, self._host = adapter, "meta" if device.type == "meta" else "cpu"
        with self._named_failures():
            offers = [self._held(offer) for offer in offers_in(adapter.weights)]
            if not offers:
                raise CheckpointError("it has no tensors")
        self._tensors = NamedTensors(offers, names, device)

    def of(self, shard: Shard) -> Factors | None:
        """None if the adapter leaves that module alone."""
        down, up, read = shard.module + DOWN, shard.module + UP, self._tensors.read
        if not self._tensors.dtype_of(down):
            return None
        rank, (rows, columns) = self._tensors.shape_of(down)[0], shard.part
        with self._named_failures():
            return Factors(
                read(down, (rank, shard.inputs), torch.float32, (slice(None), columns)),
                read(up, (shard.outputs, rank), torch.float32, (rows,)),
            )

    def refuse_unused(self, layers: int, advice: str) -> None:
        with self._named_failures():
            if unused := self._tensors.unused(layers):
                raise CheckpointError(f"these tensors cannot be used: {some_of(unused)}; {advice}")

    def _held(self, offer: Offer) -> Offer:
        """A copy, since a trainer may rewrite the file before an update needs it again."""
        name, tensor = offer.name.removeprefix(ROOT), offer.view().to(self._host, copy=True)
        if name.endswith(UP):
            module, scaling = name.removesuffix(UP), self._adapter.scaling
            if tensor.shape[1:] != (rank := scaling.rank(module),):
                shape = list(tensor.shape)
                raise CheckpointError(f"tensor {name} has shape {shape}, but its rank is {rank}")
            tensor = tensor.float() * scaling.scale(module)
        return Offer(name, tensor.shape, partial(Tensor.detach, tensor))

    @contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"the adapter {self._adapter.source}: {error}") from None
