"""FP8 weights: stored with a scale for each tensor, channel or block, or converted at load."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.backend import Kernels
from ...kernels.layout import Linear
from ..errors import CheckpointError
from ..ranks import Ranks
from .format import Product, Shard, Size, Weight, WeightFormat
from .plain import Plain
from .tensors import Tensors

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # despite its name, the second is a factor too


class Block(NamedTuple):
    """The weights that share a scale."""

    outputs: int
    inputs: int

    def grid(self, shard: Shard) -> tuple[int, int]:
        """The shape of the whole matrix's scales."""
        return -(-shard.outputs // self.outputs), -(-shard.inputs // self.inputs)


@dataclass(frozen=True)
class Fp8Weight(Weight):
    codes: Tensor  # [outputs, inputs] uint8
    scales: Tensor  # [outputs, ceil(inputs / group)] float32
    group: int

    @property
    def layout(self) -> object:
        return type(self), self.group

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales

    def with_tensors(self, *tensors: Tensor) -> Weight:
        return type(self)(*tensors, group=self.group)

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
    declares_fp8_activations: bool = field(default=False, kw_only=True)

    @property
    def block_widths(self) -> tuple[int, ...]:
        return (self.block_inputs,)

    @property
    def alignment(self) -> int:
        return self.block_inputs

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        if not _is_fp8(tensors, shard):
            return Plain().read(tensors, shard, dtype)
        codes, block = _read_codes(tensors, shard), Block(self.block_outputs, self.block_inputs)
        scales = _read_scales(tensors, f"{shard.module}.weight_scale_inv", block.grid(shard))
        return _block_scaled(codes, scales, block, shard)


@dataclass(frozen=True)
class ScaledFp8(WeightFormat):
    """A matrix is plain, or scaled by tensor, channel or block, as its own tensors tell."""

    name = "fp8"
    blocks: tuple[Block, ...] = ()  # that the config declares
    declares_fp8_activations: bool = field(default=False, kw_only=True)

    @property
    def block_widths(self) -> tuple[int, ...]:
        return tuple(block.inputs for block in self.blocks)

    @property
    def alignment(self) -> int:
        return math.lcm(*self.block_widths) if self.blocks else super().alignment

    def read(self, tensors: Tensors, shard: Shard, dtype: torch.dtype) -> Weight:
        refuse_smoothing(tensors, shard.module)
        names = (f"{shard.module}.{name}" for name in SCALE_NAMES)
        name = next(filter(tensors.dtype_of, names), None)
        if not _is_fp8(tensors, shard):
            weight = Plain().read(tensors, shard, dtype)
            if name:  # they could be values or codes, and a wrong guess would go unnoticed
                raise CheckpointError(f"tensor {name} scales a weight that is not stored in FP8")
            return weight
        if not name:
            rule = "; experts must have a tensor each" if ".experts." in shard.module else ""
            raise CheckpointError(
                f"tensor {shard.module}.weight is FP8, but has no {' or '.join(SCALE_NAMES)}{rule}"
            )
        codes = _read_codes(tensors, shard)
        scales = _read_scales(tensors, name, tensors.shape_of(name))
        return self._scaled(codes, scales, name, shard)

    def _scaled(self, codes: Tensor, scales: Tensor, name: str, shard: Shard) -> Fp8Weight:
        """codes: of the shard. scales: of the whole matrix, as stored under `name`"""
        blocks = [block for block in self.blocks if block.grid(shard) == scales.shape]
        if len(blocks) == 1:
            return _block_scaled(codes, scales, blocks[0], shard)
        if scales.numel() == 1 or scales.shape in ((shard.outputs,), (shard.outputs, 1)):
            by_output = scales.view(-1, 1).expand(shard.outputs, 1)[shard.part[0]]
            return Fp8Weight(codes, by_output.contiguous(), group=len(shard.columns))
        fits = "several of the config's blocks" if blocks else "no tensor, channel or block scaling"
        raise CheckpointError(
            f"tensor {name} has shape {list(scales.shape)}, which fits {fits} "
            f"for a matrix of {[shard.outputs, shard.inputs]}"
        )


@dataclass(frozen=True)
class ConvertedFp8(Plain):
    """`--quantization fp8` on a plain checkpoint."""

    name = "fp8"

    def converted(self, weight: Weight, shard: Shard, ranks: Ranks) -> Weight:
        return quantized(weight, shard, ranks, scale_type=torch.bfloat16)


def quantized(weight: Weight, shard: Shard, ranks: Ranks, scale_type: torch.dtype) -> Fp8Weight:
    """With a scale for each output."""
    values = weight.unpacked(torch.float32)
    peaks = values.abs().amax(-1, keepdim=True)
    if len(shard.columns) < shard.inputs:  # the ranks must hold the model that one would
        peaks = ranks.most(peaks)
    return Fp8Weight(*fp8.quantize_outputs(values, peaks, scale_type), group=len(shard.columns))


def refuse_smoothing(tensors: Tensors, module: str) -> None:
    if tensors.dtype_of(smoothing := f"{module}.pre_quant_scale"):
        raise CheckpointError(f"tensor {smoothing} rescales inputs, which is not supported")


def _is_fp8(tensors: Tensors, shard: Shard) -> bool:
    return tensors.dtype_of(f"{shard.module}.weight") == torch.float8_e4m3fn


def _read_codes(tensors: Tensors, shard: Shard) -> Tensor:
    shape = shard.outputs, shard.inputs
    return tensors.read_stored(f"{shard.module}.weight", shape, shard.part).view(torch.uint8)


def _block_scaled(codes: Tensor, scales: Tensor, block: Block, shard: Shard) -> Fp8Weight:
    """codes: of the shard. scales: the whole matrix's grid"""
    scales = scales.repeat_interleave(block.outputs, 0)[shard.part[0]]
    # Inputs that begin within a block get narrower groups, whose edges include the blocks'.
    group = math.gcd(block.inputs, shard.columns.start)
    scales = scales[:, [first // block.inputs for first in shard.columns[::group]]]
    return Fp8Weight(codes, scales, group)


def _read_scales(tensors: Tensors, name: str, shape: tuple[int, ...]) -> Tensor:
    if tensors.dtype_of(name) == torch.uint8:  # a byte b stands for 2 ** (b - 127)
        return tensors.read_stored(name, shape).view(torch.float8_e8m0fnu).float()
    return tensors.read(name, shape, torch.float32)
