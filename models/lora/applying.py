"""How adapters reach the layers: merged into the weights at load, or beside them for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.layout import Activation, LowRank
from ..config import DecoderConfig
from ..names import Names
from ..weights.format import Product, Shard, Weight, WeightFormat
from ..weights.plain import PlainWeight
from .adapter import Adapters
from .factors import AdapterTensors, Factors


class Lora:
    """What the loader and the decoder ask of adapters. This one has none."""

    def merged(self, weight: Weight, shard: Shard) -> Weight:
        return weight

    def attached(
        self, product: Product, shards: list[Shard], order: Tensor | None, dtype: torch.dtype
    ) -> Product:
        """shards: that the product was fused from, before its outputs were put in `order`"""
        return product

    def choose(self, numbers: Tensor, rows: Tensor | None = None) -> None:
        """The adapters [T] int32 of the tokens that products get from now on, or of these rows."""

    def refuse_unused(self, layers: int) -> None:
        """Once all is loaded."""


NO_LORA = Lora()


def lora_for(
    adapters: Adapters,
    config: DecoderConfig,
    names: Names,
    weights: WeightFormat,
    device: torch.device,
) -> Lora:
    if not adapters:
        return NO_LORA
    tensors = [AdapterTensors(adapter, names, device) for adapter in adapters]
    if len(adapters) == 1 and not adapters[0].name and not weights.name:
        return MergedLora(tensors[0], names.head if config.tied_head else None)
    return BatchedLora(tensors)


class MergedLora(Lora):
    def __init__(self, tensors: AdapterTensors, tied_head: str | None) -> None:
        self._tensors, self._tied_head = tensors, tied_head

    def merged(self, weight: Weight, shard: Shard) -> Weight:
        if shard.module == self._tied_head or not (factors := self._tensors.of(shard)):
            return weight
        assert isinstance(weight, PlainWeight), "quantised weights get their adapters beside them"
        merged = torch.addmm(weight.values.float(), factors.up, factors.down)
        return PlainWeight(merged.to(weight.values.dtype))

    def refuse_unused(self, layers: int) -> None:
        self._tensors.refuse_unused(
            layers, "only the LoRA matrices of the model's linear layers can"
        )


class BatchedLora(Lora):
    numbers: Tensor

    def __init__(self, tensors: list[AdapterTensors]) -> None:
        self._tensors = tensors

    def attached(
        self, product: Product, shards: list[Shard], order: Tensor | None, dtype: torch.dtype
    ) -> Product:
        factors = [[tensors.of(shard) for shard in shards] for tensors in self._tensors]
        if not any(map(any, factors)):
            return product
        stack = _stacked(factors, shards, order, dtype)
        size = product.size._replace(nbytes=product.size.nbytes + sum(t.nbytes for t in stack))
        return AdaptedProduct(product.kernels, product.layer, size, product, stack, self)

    def choose(self, numbers: Tensor, rows: Tensor | None = None) -> None:
        self.numbers = numbers if rows is None else numbers.index_select(0, rows)

    def refuse_unused(self, layers: int) -> None:
        advice = (
            "beside other adapters or on quantised weights, only the LoRA matrices of attention's "
            "and the MLPs' projections can, and not those of experts, routers or the head"
        )
        for tensors in self._tensors:
            tensors.refuse_unused(layers, advice)
        self._tensors = []  # the stacks have all that is needed


@dataclass(frozen=True, slots=True)
class AdaptedProduct(Product):
    base: Product
    stack: LowRank
    lora: BatchedLora

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.add_low_rank(self.base(x), x, self.stack, self.lora.numbers)

    def in_parts(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        parts = self.base.in_parts(x)
        self.kernels.add_low_rank(parts[0], x, self.stack, self.lora.numbers)
        return parts

    def activated(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        numbers = self.lora.numbers
        return self.kernels.add_low_rank(self.base(x), x, self.stack, numbers, activation, gated)


def _stacked(
    factors: list[list[Factors | None]],
    shards: list[Shard],
    order: Tensor | None,
    dtype: torch.dtype,
) -> LowRank:
    """factors: [adapter][shard]

    Fused modules take their own runs of one rank, so `up` is block-diagonal. Two of equal width
    are the halves of the outputs instead, which spares the widest matrix its zeros.
    """
    widths = [len(shard.rows) for shard in shards]
    are_halves = order is None and len(widths) == 2 and widths[0] == widths[1]
    ranks = [[len(each.down) if each else 0 for each in own] for own in factors]
    rank = LowRank.padded(max(map(max if are_halves else sum, ranks)))
    like = next(each.down for own in factors for each in own if each).to(dtype)
    down = like.new_zeros(len(factors), (1 + are_halves) * rank, len(shards[0].columns))
    up = like.new_zeros(len(factors), rank, sum(widths))
    for adapter, own in enumerate(factors):
        for place, each in enumerate(own):
            if each:
                first = place * rank if are_halves else sum(ranks[adapter][:place])
                down[adapter, first : first + len(each.down)] = each.down
                outputs = up[adapter, first % rank :, sum(widths[:place]) :]
                outputs[: len(each.down), : widths[place]] = each.up.T
    return LowRank(down, up if order is None else up[..., order].contiguous())
