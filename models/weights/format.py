"""What every format of weights provides. Layers hold `Product`s, and never ask what is in them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Activation, Linear, Routes
from ..ranks import Ranks
from .tensors import Tensors


class Shard(NamedTuple):
    """A rank's part of a module's matrix [outputs, inputs]."""

    module: str
    outputs: int
    inputs: int
    rows: range
    columns: range

    @property
    def part(self) -> tuple[slice, slice]:
        return slice(self.rows.start, self.rows.stop), slice(self.columns.start, self.columns.stop)

    def transposed(self) -> "Shard":
        return Shard(self.module, self.inputs, self.outputs, self.columns, self.rows)


class Size(NamedTuple):
    weights: int
    nbytes: int
    unpacks: bool = False  # a long prefill makes a passing copy in the model's type


@dataclass(frozen=True, slots=True)
class Product:
    """A matrix, or a stack of experts, ready on the device. `kernels` state the shapes."""

    kernels: Kernels
    layer: Linear
    size: Size

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.layer)

    def in_parts(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.kernels.linear_in_parts(x, self.layer, onto)

    def activated(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return self.kernels.activated_linear(x, self.layer, activation, gated)

    def through(
        self, x: Tensor, down: "Product", activation: Activation, gated: bool, onto: Tensor | None
    ) -> Tensor:
        """An MLP, in parts."""
        return down.in_parts(self.activated(x, activation, gated), onto)

    def mixed(self, x: Tensor, down: Self, routes: Routes, activation: Activation) -> Tensor:
        return self.kernels.mix_experts(x, self.layer, down.layer, routes, activation)

    def overwrite(self, rows: slice | Tensor, weight: "Weight") -> None:
        """In place, these outputs' weights. A stack's outputs count on from expert to expert."""
        held, new = self.layer, weight.product(self.kernels, None).layer
        if held.weight.is_mkldnn:  # its blocks cannot be indexed
            whole = held.weight.to_dense()
            whole[rows] = new.weight.to_dense()
            held.weight.copy_(self.kernels.prepare_linear(Linear(whole)).weight)
            return
        held.weight.view(-1, held.weight.shape[-1])[rows] = new.weight.to_dense()
        if held.scales is not None and new.scales is not None:
            held.scales.view(-1, held.scales.shape[-1])[rows] = new.scales


class Weight(ABC):
    """A matrix as its format holds it, until it is fused with its neighbours."""

    @property
    @abstractmethod
    def layout(self) -> object:
        """Only weights with equal layouts can be joined."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """Each has a row for each output, so matrices can be joined and reordered anywhere."""

    @abstractmethod
    def with_tensors(self, *tensors: Tensor) -> "Weight": ...

    def joined(
        self, others: Sequence["Weight"], join: Callable[[Iterable[Tensor]], Tensor], experts: int
    ) -> "Weight | None":
        """This and others of its layout as one matrix or stack, or None if they cannot be."""
        tensors = zip(*(weight.tensors for weight in (self, *others)), strict=True)
        return self.with_tensors(*map(join, tensors))

    @abstractmethod
    def unpacked(self, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def product(self, kernels: Kernels, bias: Tensor | None) -> Product: ...


class WeightFormat(ABC):
    name: str | None  # as `--quantization` and a job's settings have it
    declares_fp8_activations: bool = False  # the checkpoint's config does, for all its matrices

    @property
    def alignment(self) -> int:
        """Ranks cut an MLP at multiples of this. The kernels' tiles end there."""
        return 64

    @property
    def block_widths(self) -> tuple[int, ...]:
        """The inputs that share a scale, in FP8 matrices that are scaled by blocks."""
        return ()

    @property
    def norm_group(self) -> int | None:
        """If products take FP8 inputs, the group in which norms make those on their way."""
        return None

    @abstractmethod
    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight: ...

    def packs(self, tensors: Tensors, module: str) -> bool:
        """Whether it stores this module's codes several to a word. Updates cannot reach those."""
        return False

    def drawn(self, weight: Weight, shard: Shard) -> Weight:
        """A layer's random matrix, as a checkpoint of this format would have it."""
        return weight

    def converted(self, weight: Weight, shard: Shard, ranks: Ranks) -> Weight:
        """A layer's matrix as it will be held. The embedding and the routers do not pass here."""
        return weight
