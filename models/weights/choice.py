"""Which format a checkpoint stores, and which it is run in."""

from typing import Any

from ..errors import CheckpointError
from .format import WeightFormat
from .fp8 import BlockFp8, ConvertedFp8
from .plain import Plain

CONVERSIONS: dict[str, WeightFormat] = {"fp8": ConvertedFp8()}  # by `--quantization`


def stored_format(quantization_config: dict[str, Any] | None) -> WeightFormat:
    match quantization_config or None:
        case None:
            return Plain()
        case {"quant_method": "fp8", "weight_block_size": block} if block:
            if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
                raise ValueError(f"weight_block_size {block}")
            return BlockFp8(*block)
        case {"quant_method": "fp8"}:
            found = "'fp8' without a weight_block_size"
        case other:
            found = repr(other.get("quant_method"))
    raise CheckpointError(
        f"its quantization_config is for {found}, which is not supported; use a block-scaled "
        "FP8 checkpoint, or an unquantised one with --quantization fp8"
    )


def running_format(stored: WeightFormat, quantization: str | None) -> WeightFormat:
    """A checkpoint that is quantised already is left as it was stored."""
    return CONVERSIONS[quantization] if quantization and not stored.name else stored
