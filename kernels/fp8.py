"""FP8: a value is an e4m3 code, held as uint8, times a scale.

Codes are widened as they are read, but for those of layers whose inputs are in FP8 too. A device
without FP8 units rounds those inputs alike, so every device runs one model.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layout import Linear

LARGEST = 448.0
# Kernels may apply a cache row's scale in float16, where it is normal and cannot overflow a code.
LEAST_SCALE, MOST_SCALE = 2.0**-14, 146.0
LEAST_PEAK = 1e-20  # inputs that are all zero get this one's scale
INPUT_BLOCK, WHOLE_ROW = 128, 0  # the inputs of a token that share a scale


def encode(x: Tensor, scales: Tensor) -> Tensor:
    return (x.float() / scales).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def decode(codes: Tensor) -> Tensor:
    """float16, which holds every code exactly."""
    if not codes.is_cpu:
        return codes.view(torch.float8_e4m3fn).half()
    # The CPU's own cast goes value by value. These are the bits of the code over 256.
    return codes.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.half).mul_(256)


def quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Cache rows [..., D] as codes [..., D] and float32 scales [..., 1]."""
    scales = rows.abs().amax(-1, keepdim=True).float() / LARGEST
    scales = scales.clamp_(LEAST_SCALE, MOST_SCALE)
    return encode(rows, scales), scales


def cached(tensor: Tensor, scales: Tensor | None, index: Any, dtype: torch.dtype) -> Tensor:
    """tensor[index], widened to `dtype` if it has scales. The index leaves the channels whole."""
    if scales is None:
        return tensor[index]
    return decode(tensor[index]).to(dtype).mul_(scales[index])


def quantize_outputs(
    weight: Tensor, peaks: Tensor, scale_type: torch.dtype = torch.bfloat16
) -> tuple[Tensor, Tensor]:
    """Codes, and one scale for each output. Codes have exponents, so finer would gain nothing.

    peaks:      [out, 1], the largest magnitude in each row of the whole matrix
    scale_type: in which kernels apply the scales. They are float32, but exact in that type.
    """
    scales = peaks.float() / LARGEST
    scales = scales.clamp_(min=1e-20).to(scale_type).float()
    return encode(weight, scales), scales


def block_group(width: int) -> int:
    """For weights in blocks of this width. No group of inputs crosses a block's edge."""
    return math.gcd(width, INPUT_BLOCK)


def input_group(layer: Linear) -> int:
    """The inputs of a token that share a scale, in a layer with `fp8_inputs`."""
    assert layer.scales is not None
    return WHOLE_ROW if layer.scales.shape[-1] == 1 else block_group(layer.group)


def rounded_inputs(x: Tensor, group: int) -> Tensor:
    """float32, the values that the codes of x [T, in] stand for."""
    depth = x.shape[1]
    group = group or depth
    groups = F.pad(x.float(), (0, -depth % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(-1, keepdim=True).clamp_(min=LEAST_PEAK) * (1 / LARGEST)
    codes = groups.mul(scales.reciprocal()).to(torch.float8_e4m3fn).view(torch.uint8)
    return (decode(codes) * scales).flatten(1)[:, :depth]


def widened(layer: Linear, dtype: torch.dtype) -> Linear:
    """The layer with plain weights."""
    if layer.scales is None:
        return layer
    scales = layer.scales
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(layer.group, -1)[..., : layer.weight.shape[-1]]
    return Linear(decode(layer.weight).float().mul_(scales).to(dtype), layer.bias)
