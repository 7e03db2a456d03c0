"""Gives the layers their norms and products, cut to this rank's share.

It notes how it read each and where it put it, so that an update can do the same again. A layer
must therefore keep what it is given, or a view of it, and never a copy.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Norm
from ..config import DecoderConfig
from ..lora.applying import NO_LORA, Lora
from ..names import Names
from ..ranks import ALONE, Ranks
from .destinations import Destination, Destinations, Entry, NotedTensors
from .format import Product, Shard, Weight, WeightFormat
from .plain import PlainWeight
from .tensors import RandomTensors, Tensors, some_of

log = logging.getLogger("sparsegen")

T = TypeVar("T", covariant=True)
U = TypeVar("U")


@dataclass(frozen=True)
class Reading(Generic[T]):
    """A value, and how it follows from a checkpoint."""

    value: T
    entries: tuple[Entry, ...]
    again: Callable[["Loader"], T]  # outlives the load, so it holds no weights and no loader

    def then(self, change: Callable[[T], U]) -> "Reading[U]":
        again = self.again
        return Reading(change(self.value), self.entries, lambda load: change(again(load)))


class Projection(NamedTuple):
    """One module of a checkpoint, waiting to be `fused`."""

    weight: Reading[Weight]
    shard: Shard
    bias: Reading[Tensor] | None = None

    @property
    def outputs(self) -> int:
        return len(self.shard.rows)


@dataclass(frozen=True)
class Loader:
    config: DecoderConfig  # of the whole model
    names: Names
    tensors: Tensors
    format: WeightFormat
    kernels: Kernels
    dtype: torch.dtype
    ranks: Ranks = ALONE
    lora: Lora = NO_LORA
    destinations: Destinations = field(default_factory=Destinations)

    def vector(self, name: str, width: int, dtype: torch.dtype | None = None) -> Reading[Tensor]:
        return self._reading(lambda load: load.tensors.read(name, (width,), dtype or load.dtype))

    def gains(self, module: str, width: int) -> Reading[Tensor]:
        """What a norm multiplies by."""
        if self.config.norm == "rms_offset":  # in 16 bits, 1 + w would round most of w away
            return self.vector(f"{module}.weight", width, torch.float32).then(lambda w: 1 + w)
        return self.vector(f"{module}.weight", width)

    def norm(
        self,
        module: str,
        width: int,
        eps: float | None = None,
        centred: bool = False,
        order: Tensor | None = None,
    ) -> Norm:
        """order: the channels, if they are to be rearranged"""

        def hold(vector: Reading[Tensor]) -> Tensor:
            return self.hold(vector if order is None else vector.then(lambda whole: whole[order]))

        kind, eps = self.config.norm, self.config.norm_eps if eps is None else eps
        is_centred = kind == "layer" or (centred and kind != "rms_offset")
        bias = hold(self.vector(f"{module}.bias", width)) if is_centred else None
        return Norm(hold(self.gains(module, width)), bias, eps, self.format.norm_group)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | None = None,
        rows: range | None = None,
    ) -> Reading[Tensor]:
        """A matrix, or these rows of it, that is never kept quantised."""
        shard, dtype = _shard(module, outputs, inputs, rows, None), dtype or self.dtype
        stored = self._matrix(
            module,
            lambda load: load.lora.merged(load.format.read(load.tensors, shard, dtype), shard),
        )
        return stored.then(lambda weight: weight.unpacked(dtype))

    def plain(
        self,
        module: str,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | None = None,
        rows: range | None = None,
    ) -> PlainWeight:
        """A `matrix` that the layer holds as it is."""
        return PlainWeight(self.hold(self.matrix(module, outputs, inputs, dtype, rows)))

    def hold(self, *parts: Reading[Tensor]) -> Tensor:
        """The parts end to end, as a tensor that updates reach. A single one is not copied."""
        whole = parts[0].value if len(parts) == 1 else torch.cat([part.value for part in parts])
        for part, rows in zip(parts, _runs(len(part.value) for part in parts), strict=True):
            self._note(part, whole, partial(whole.__setitem__, rows))
        return whole

    def product(self, matrix: Reading[Tensor]) -> Product:
        """It shares the matrix's memory, unless the kernels have a layout of their own."""
        weight = matrix.then(PlainWeight)
        product = weight.value.product(self.kernels, None)
        self._note(weight, product, partial(product.overwrite, slice(None)))
        return product

    def projection(
        self,
        module: str,
        outputs: int,
        inputs: int,
        biased: bool = False,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Projection:
        """A layer's matrix: all of it, or this rank's outputs or inputs."""
        shard, bias = _shard(module, outputs, inputs, rows, columns), None
        weight = self._matrix(module, lambda load: load._weight(shard))
        if isinstance(self.tensors, RandomTensors):
            weight = replace(weight, value=self.format.drawn(weight.value, shard))
        if biased:
            name, part = f"{module}.bias", shard.part[:1]
            bias = self._reading(lambda load: load.tensors.read(name, (outputs,), load.dtype, part))
            if columns is not None and self.ranks.rank:
                bias = bias.then(Tensor.zero_)  # the ranks' outputs are summed
        return Projection(weight, shard, bias)

    def plain_projection(self, module: str, outputs: int, inputs: int, rows: range) -> Projection:
        """A `matrix`, waiting to be `fused`."""
        weight = self.matrix(module, outputs, inputs, rows=rows).then(PlainWeight)
        return Projection(weight, _shard(module, outputs, inputs, rows, None))

    def channels(self, width: int) -> range:
        """This rank's share of an MLP."""
        return self.ranks.share(width, self.format.alignment)

    def fused(self, *parts: Projection, order: Tensor | None = None, experts: int = 0) -> Product:
        """Projections of one input as one product.

        order:   the outputs, if they are to be rearranged
        experts: makes it a stack of this many
        """

        def join(tensors: Iterable[Tensor]) -> Tensor:
            whole = torch.cat([*tensors])
            whole = whole if order is None else whole[order]
            return whole.unflatten(0, (experts, -1)) if experts else whole

        weights: list[Reading[Weight]] = [part.weight for part in parts]
        bias, dtype = None, self.dtype
        if not (whole := _joined(weights, join, experts)):  # they were not quantised alike
            names = (weight.entries[0].name for weight in weights)
            self.destinations.widened += filter(self.destinations.packed.__contains__, names)
            weights = [each.then(lambda w: PlainWeight(w.unpacked(dtype))) for each in weights]
            whole = _joined(weights, join, experts)
            assert whole
        if biases := [part.bias.value for part in parts if part.bias]:
            zeros = biases[0].new_zeros
            bias = join([part.bias.value if part.bias else zeros(part.outputs) for part in parts])
        product = whole.product(self.kernels, bias)

        runs, held_bias = _runs(part.outputs for part in parts), product.layer.bias
        places = runs if order is None else [order.argsort()[run] for run in runs]
        for part, weight, rows in zip(parts, weights, places, strict=True):
            self._note(weight, product, partial(product.overwrite, rows))
            if part.bias and held_bias is not None:
                self._note(part.bias, product, partial(held_bias.view(-1).__setitem__, rows))
        shards = [part.shard for part in parts]
        return product if experts else self.lora.attached(product, shards, order, dtype)

    def warn_of_unused(self) -> None:
        """Once all is loaded. Such tensors may belong to mathematics that the family lacks."""
        self.lora.refuse_unused(len(self.config.layers))
        self.destinations.unused = unused = self.tensors.unused(len(self.config.layers))
        if self.ranks.rank == 0 and unused:
            log.warning(
                "config.json gives no use to these tensors, so the model runs without them: %s",
                some_of(unused),
            )
        if self.ranks.rank == 0 and (widened := self.destinations.widened):
            log.warning(
                "these 4-bit matrices are held unquantised, because they are multiplied together "
                "with others that are stored in another way: %s",
                some_of(widened),
            )

    def _matrix(self, module: str, read: Callable[["Loader"], Weight]) -> Reading[Weight]:
        weight = self._reading(read)
        if self.format.packs(self.tensors, module):
            self.destinations.packed |= {f"{module}.weight", *(e.name for e in weight.entries)}
        return weight

    def _weight(self, shard: Shard) -> Weight:
        if self.names.transposed and not self.format.packs(self.tensors, shard.module):
            stored = self.format.read(self.tensors, shard.transposed(), self.dtype)
            weight = PlainWeight(stored.unpacked(self.dtype).T)
        else:
            weight = self.format.read(self.tensors, shard, self.dtype)
        return self.format.converted(self.lora.merged(weight, shard), shard, self.ranks)

    def _reading(self, read: Callable[["Loader"], T]) -> Reading[T]:
        noted = NotedTensors(self.tensors)
        value = read(replace(self, tensors=noted))
        return Reading(value, tuple(noted.entries), read)

    def _note(self, reading: Reading[U], target: object, write: Callable[[U], None]) -> None:
        again = reading.again
        destination = Destination(reading.entries, target, lambda load: write(again(load)))
        self.destinations.each.append(destination)


def _joined(
    weights: list[Reading[Weight]], join: Callable[[Iterable[Tensor]], Tensor], experts: int
) -> Weight | None:
    first, *others = (weight.value for weight in weights)
    is_alike = all(other.layout == first.layout for other in others)
    return first.joined(others, join, experts) if is_alike else None


def _runs(lengths: Iterable[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def _shard(
    module: str, outputs: int, inputs: int, rows: range | None, columns: range | None
) -> Shard:
    rows = range(outputs) if rows is None else rows
    return Shard(module, outputs, inputs, rows, range(inputs) if columns is None else columns)
