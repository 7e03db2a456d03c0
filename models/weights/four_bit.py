"""4-bit weights, whichever library stored them: how they are cut, joined and held."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import four_bit
from ...kernels.backend import Kernels
from ...kernels.layout import FourBitKind, Linear, Packing
from .format import Product, Shard, Size, Weight, WeightFormat
from .plain import Plain
from .tensors import Tensors

# The groups that the kernels take. A wider one is held as several, which repeat its scale.
GROUPS = {"uint4": (128, 64, 32, 16), "nvfp4": (16,), "mxfp4": (32, 16)}
PADDED_GROUP = 32  # at most, for groups of uneven sizes


class Codes(NamedTuple):
    """A shard's rows and columns, with the scales of all the groups in those rows."""

    kind: FourBitKind  # integers are uint4 until a whole product turns out to be symmetric
    codes: Tensor  # [rows, columns] uint8, one in each
    groups: Tensor  # [columns] int64 on the CPU, each one's group
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None = None  # [rows, groups] uint8, of integers
    factor: Tensor | None = None  # [1] float32, of nvfp4


@dataclass(frozen=True)
class FourBitWeight(Weight):
    """The fields are those of `Linear` and `Packing`."""

    kind: FourBitKind
    inputs: int
    group: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    factors: Tensor | None
    order: Tensor | None

    @classmethod
    def of(cls, stored: Codes) -> "FourBitWeight":
        kind, codes, groups, scales, zeros, factor = stored
        inputs, order = len(groups), None
        if not (group := _even_group(groups, GROUPS[kind])):
            groups, order = groups.sort(stable=True)
            if not (group := _even_group(groups, GROUPS[kind])):
                group = min(PADDED_GROUP, GROUPS[kind][0])
            groups, order = (each.to(codes.device) for each in _padded(groups, order, group))
            nothing = 0 if zeros is None else zeros[:, groups]
            codes = codes[:, order].where(order >= 0, nothing)
            order = order.clamp(min=0).int()
        own = groups[::group].to(codes.device)
        codes = four_bit.paired(F.pad(codes, (0, -codes.shape[1] % group)))
        zeros = None if zeros is None else zeros[:, own]
        factors = None if factor is None else factor.repeat(len(codes))
        return cls(kind, inputs, group, codes, scales[:, own], zeros, factors, order)

    @property
    def layout(self) -> object:
        return FourBitWeight, self.kind

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The last has zeros or factors, if the kind has either."""
        own = self.codes, self.scales, self.zeros, self.factors
        return tuple(tensor for tensor in own if tensor is not None)

    def with_tensors(self, *tensors: Tensor) -> "FourBitWeight":
        codes, scales, *rest = tensors
        zeros, factors = (None if own is None else rest[0] for own in (self.zeros, self.factors))
        return replace(self, codes=codes, scales=scales, zeros=zeros, factors=factors)

    def joined(
        self, others: Sequence[Weight], join: Callable[[Iterable[Tensor]], Tensor], experts: int
    ) -> Weight | None:
        weights = [self, *cast(Sequence[FourBitWeight], others)]
        group = min(weight.group for weight in weights)
        is_ordered = any(weight.order is not None for weight in weights)
        columns = max(len(weight._order()) for weight in weights) if is_ordered else self.inputs
        weights = [weight._recut(group, columns, is_ordered) for weight in weights]
        order = None
        if is_ordered:  # the matrices of one product read the same columns
            orders = torch.stack([weight._order() for weight in weights])
            orders = orders.unflatten(0, (experts or 1, -1))
            if (orders != orders[:, :1]).any():
                return None
            order = (orders[:, 0] if experts else orders[0, 0]).contiguous()
        tensors = map(join, zip(*(weight.tensors for weight in weights), strict=True))
        return replace(weights[0].with_tensors(*tensors), order=order)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return four_bit.widened(self._layer(None), self.inputs, dtype).weight

    def product(self, kernels: Kernels, bias: Tensor | None) -> Product:
        is_symmetric = self.zeros is not None and (self.zeros == four_bit.MIDDLE).all()
        held = replace(self, kind="int4", zeros=None) if is_symmetric else self
        layer = kernels.prepare_linear(held._layer(bias))
        weights = self.codes.shape[:-1].numel() * self.inputs
        return Product(kernels, layer, Size(weights, _nbytes(layer), unpacks=True))

    def _layer(self, bias: Tensor | None) -> Linear:
        packing = Packing(self.kind, self.zeros, self.factors, self.order)
        return Linear(self.codes, bias, self.scales, self.group, packing)

    def _order(self) -> Tensor:
        if self.order is None:
            return torch.arange(self.inputs, dtype=torch.int32, device=self.codes.device)
        return self.order

    def _recut(self, group: int, columns: int, is_ordered: bool) -> "FourBitWeight":
        """With narrower groups, and with more columns, whose weights are zero."""
        count = -(-columns // group)
        if group == self.group and not is_ordered:
            return self

        def spread(values: Tensor) -> Tensor:
            values = values.repeat_interleave(self.group // group, 1)
            return F.pad(values, (0, count - values.shape[1]))

        zeros = None if self.zeros is None else spread(self.zeros)
        codes, order = F.pad(self.codes, (0, count * group // 2 - self.codes.shape[1])), None
        if is_ordered:
            real = len(order := self._order())
            order, codes = F.pad(order, (0, count * group - real)), four_bit.nibbles(codes)
            codes[:, real:] = 0 if zeros is None else zeros.repeat_interleave(group, 1)[:, real:]
            codes = four_bit.paired(codes)
        scales = spread(self.scales)
        return replace(self, group=group, codes=codes, scales=scales, zeros=zeros, order=order)


class Scheme(ABC):
    """One library's way of storing a matrix in 4 bits."""

    kind: FourBitKind
    group_sizes: tuple[int, ...]  # that the config declares; -1 stands for a whole row

    @abstractmethod
    def stores(self, tensors: Tensors, module: str) -> bool: ...

    @abstractmethod
    def read(self, tensors: Tensors, shard: Shard) -> Codes: ...


@dataclass(frozen=True)
class FourBit(WeightFormat):
    """A matrix is in one of the schemes, or else in the format of the rest, as its tensors tell."""

    name: str | None = field()
    schemes: tuple[Scheme, ...]
    rest: WeightFormat = field(default_factory=Plain)
    # These concern only a shape, which has no tensors to tell.
    is_symmetric: bool = True
    only_experts: bool = False

    @property
    def alignment(self) -> int:
        sizes = (size for scheme in self.schemes for size in scheme.group_sizes if size > 0)
        return math.lcm(self.rest.alignment, *sizes)

    def packs(self, tensors: Tensors, module: str) -> bool:
        return any(scheme.stores(tensors, module) for scheme in self.schemes)

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        for scheme in self.schemes:
            if scheme.stores(tensors, shard.module):
                return FourBitWeight.of(scheme.read(tensors, shard))
        return self.rest.read(tensors, shard, dtype)

    def drawn(self, weight: Weight, shard: Shard) -> Weight:
        """Codes that follow the random weights, so that their size stays about 0.02."""
        if self.only_experts and ".experts." not in shard.module:
            return weight
        kind, size = self.schemes[0].kind, self.schemes[0].group_sizes[0]
        steps = (weight.unpacked(torch.float32) * 2**7).round_()
        groups = runs_of(size if size > 0 else shard.inputs, shard)
        ones = steps.new_ones(len(steps), int(groups[-1]) + 1, dtype=torch.uint8)
        if kind == "uint4":
            zeros = ones * (four_bit.MIDDLE if self.is_symmetric else four_bit.MIDDLE - 1)
            codes = steps.add_(zeros[:, :1]).clamp_(0, 15).byte()
            return FourBitWeight.of(Codes(kind, codes, groups, ones * 2.0**-7, zeros))
        codes = steps.abs().mul_(1.7).clamp_(max=7).byte() | (steps < 0).byte() << 3
        if kind == "mxfp4":
            return FourBitWeight.of(Codes(kind, codes, groups, ones * (127 - 7)))
        one, factor = 0x38, steps.new_full((1,), 2.0**-7)
        return FourBitWeight.of(Codes(kind, codes, groups, ones * one, factor=factor))


def runs_of(size: int, shard: Shard) -> Tensor:
    """Each column's group, where groups are runs of so many inputs."""
    return torch.arange(shard.columns.start, shard.columns.stop) // size


def _even_group(groups: Tensor, sizes: tuple[int, ...]) -> int | None:
    """The widest of these sizes at whose multiples alone the columns' group changes."""
    changes = groups.diff().nonzero() + 1
    return next((size for size in sizes if not (changes % size).any()), None)


def _padded(groups: Tensor, order: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Sorted groups and their columns, with each group filled to a multiple of `size` by -1."""
    counts = groups.bincount()
    room = counts + -counts % size
    gaps = (room - counts).cumsum(0) - (room - counts)  # before each group
    columns = order.new_full((int(room.sum()),), -1)
    columns[torch.arange(len(order)) + gaps[groups]] = order
    return torch.arange(len(room)).repeat_interleave(room), columns


def _nbytes(layer: Linear) -> int:
    assert layer.packing
    packing = layer.packing
    held = layer.weight, layer.scales, packing.zeros, packing.factors, packing.order
    return sum(tensor.nbytes for tensor in held if tensor is not None)
