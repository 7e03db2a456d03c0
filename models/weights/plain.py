"""Weights in the model's own floating-point type."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Linear
from ..errors import CheckpointError
from .format import Product, Shard, Size, Weight, WeightFormat
from .tensors import Tensors


@dataclass(frozen=True)
class PlainWeight(Weight):
    values: Tensor  # [outputs, inputs]

    @property
    def layout(self) -> object:
        return PlainWeight

    @property
    def size(self) -> Size:
        return Size(self.values.numel(), self.values.nbytes)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,)

    def with_tensors(self, *tensors: Tensor) -> Weight:
        return PlainWeight(*tensors)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)

    def product(self, kernels: Kernels, bias: Tensor | None) -> Product:
        return Product(kernels, kernels.prepare_linear(Linear(self.values, bias)), self.size)


@dataclass(frozen=True)
class Plain(WeightFormat):
    name = None

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        name = f"{shard.module}.weight"
        if tensors.dtype_of(name) == torch.float8_e4m3fn:
            raise CheckpointError(
                f"tensor {name} is FP8, but config.json has no quantization_config"
            )
        return PlainWeight(tensors.read(name, (shard.outputs, shard.inputs), dtype, shard.part))
