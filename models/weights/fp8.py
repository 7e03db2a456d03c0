"""FP8 weights: stored with a scale for each block, or converted at load."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.backend import Kernels
from ...kernels.layout import Linear
from ..ranks import Ranks
from .format import Product, Shard, Size, Weight, WeightFormat
from .plain import Plain
from .tensors import Tensors


@dataclass(frozen=True)
class Fp8Weight(Weight):
    codes: Tensor  # [outputs, inputs] uint8
    scales: Tensor  # [outputs, ceil(inputs / group)] float32
    group: int

    @property
    def layout(self) -> object:
        return Fp8Weight, self.group

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales

    def with_tensors(self, *tensors: Tensor) -> Weight:
        return Fp8Weight(*tensors, group=self.group)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return fp8.widened(Linear(self.codes, None, self.scales, self.group), dtype).weight

    def product(self, kernels: Kernels, bias: Tensor | None) -> Product:
        layer = kernels.prepare_linear(Linear(self.codes, bias, self.scales, self.group))
        size = Size(self.codes.numel(), self.codes.nbytes + self.scales.nbytes, unpacks=True)
        return Product(kernels, layer, size)


@dataclass(frozen=True)
class BlockFp8(WeightFormat):
    """DeepSeek's format. A checkpoint may leave any of its matrices plain."""

    name = "fp8"
    block_outputs: int
    block_inputs: int

    @property
    def alignment(self) -> int:
        return self.block_inputs

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        name, height, width = f"{shard.module}.weight", self.block_outputs, self.block_inputs
        if tensors.dtype_of(name) != torch.float8_e4m3fn:
            return Plain().read(tensors, shard, dtype)
        codes = tensors.read_stored(name, (shard.outputs, shard.inputs), shard.part)
        blocks = -(-shard.outputs // height), -(-shard.inputs // width)
        scales = _read_scales(tensors, f"{name}_scale_inv", blocks)  # despite its name, a factor
        scales = scales.repeat_interleave(height, 0)[shard.part[0]]
        # Inputs that begin within a block get narrower groups, whose edges include the blocks'.
        group = math.gcd(width, shard.columns.start)
        scales = scales[:, [first // width for first in shard.columns[::group]]]
        return Fp8Weight(codes.view(torch.uint8), scales, group)


@dataclass(frozen=True)
class ConvertedFp8(Plain):
    """`--quantization fp8` on a plain checkpoint."""

    name = "fp8"

    def converted(self, weight: Weight, shard: Shard, ranks: Ranks) -> Weight:
        values = weight.unpacked(torch.float32)
        peaks = values.abs().amax(-1, keepdim=True)
        if len(shard.columns) < shard.inputs:  # the ranks must hold the model that one would
            peaks = ranks.most(peaks)
        return Fp8Weight(*fp8.quantize_outputs(values, peaks), group=len(shard.columns))


def _read_scales(tensors: Tensors, name: str, shape: tuple[int, int]) -> Tensor:
    if tensors.dtype_of(name) == torch.uint8:  # a byte b stands for 2 ** (b - 127)
        return tensors.read_stored(name, shape).view(torch.float8_e8m0fnu).float()
    return tensors.read(name, shape, torch.float32)
