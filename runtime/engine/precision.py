"""Whether activations are quantised. It is settled once, and replicas and ranks are told."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from ...models.model import Outline
from ..config.options import Options
from ..config.settings import W8A8


def has_fp8_units(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def uses_fp8_units(device: torch.device, backend: str) -> bool:
    """Whether FP8 activations would reach them, and not be emulated."""
    return backend != "torch" and has_fp8_units(device)


def settle_precision(
    options: Options, outline: Outline, has_units: Callable[[torch.device], bool] | None = None
) -> Options:
    """With no flag, a checkpoint that was made for FP8 activations gets them where they pay.

    has_units: answers for a device that is on another machine
    """
    placement = options.placement
    if placement.quantization or not outline.stored_format.declares_fp8_activations:
        return options
    if placement.backend != "torch" and (has_units or has_fp8_units)(outline.device):
        placement = replace(placement, quantization=W8A8)
    return replace(options, placement=placement, card_chose_precision=True)
