"""FP8 weights whose products take their inputs in FP8 too: `--quantization fp8-w8a8`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.backend import Kernels
from ...kernels.layout import Activation, Linear
from ..ranks import Ranks
from .format import Product, Shard, Size, Weight, WeightFormat
from .fp8 import Fp8Weight, quantized
from .tensors import Tensors


@dataclass(frozen=True, slots=True)
class W8A8Product(Product):
    def through(
        self, x: Tensor, down: Product, activation: Activation, gated: bool, onto: Tensor | None
    ) -> Tensor:
        if not isinstance(down, W8A8Product):  # it needs the values, as an adapter does
            return Product.through(self, x, down, activation, gated, onto)
        inner = self.kernels.activated_linear(x, self.layer, activation, gated, reader=down.layer)
        return self.kernels.linear_in_parts(inner, down.layer, onto)


@dataclass(frozen=True)
class W8A8Weight(Fp8Weight):
    def product(self, kernels: Kernels, bias: Tensor | None) -> Product:
        layer = Linear(self.codes, bias, self.scales, self.group, fp8_inputs=True)
        size = Size(self.codes.numel(), self.codes.nbytes + self.scales.nbytes)
        return W8A8Product(kernels, kernels.prepare_linear(layer), size)


@dataclass(frozen=True)
class W8A8(WeightFormat):
    """Converts a plain checkpoint. Of an FP8 one, it keeps the codes and what was left plain."""

    name = "fp8-w8a8"
    stored: WeightFormat

    @property
    def alignment(self) -> int:
        return self.stored.alignment

    @property
    def norm_group(self) -> int:
        widths = self.stored.block_widths
        return fp8.block_group(widths[0]) if widths else fp8.WHOLE_ROW

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        return self.stored.read(tensors, shard, dtype)

    def converted(self, weight: Weight, shard: Shard, ranks: Ranks) -> Weight:
        if not self.stored.name:
            weight = quantized(weight, shard, ranks, scale_type=torch.float32)
        if isinstance(weight, Fp8Weight):
            return W8A8Weight(weight.codes, weight.scales, weight.group)
        return weight
