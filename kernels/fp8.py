"""FP8 as a storage format: a value is an e4m3 code, held as uint8, times a scale.

Codes are widened as they are read and no arithmetic is in FP8, so every device runs one model.
"""

from typing import Any

import torch
from torch import Tensor

from .layout import Linear

LARGEST = 448.0
# Kernels may apply a cache row's scale in float16, where it is normal and cannot overflow a code.
LEAST_SCALE, MOST_SCALE = 2.0**-14, 146.0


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


def quantize_outputs(weight: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and one scale for each output. Codes have exponents, so finer would gain nothing.

    peaks: [out, 1], the largest magnitude in each row of the whole matrix
    """
    scales = peaks.float() / LARGEST
    scales = scales.clamp_(min=1e-20).bfloat16().float()  # exact in the type that applies them
    return encode(weight, scales), scales


def widened(layer: Linear, dtype: torch.dtype) -> Linear:
    """The layer with plain weights."""
    if layer.scales is None:
        return layer
    scales = layer.scales
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(layer.group, -1)[..., : layer.weight.shape[-1]]
    return Linear(decode(layer.weight).float().mul_(scales).to(dtype), layer.bias)
