"""Which format a checkpoint stores, and which it is run in."""

from typing import Any

from ..checkpoint import Checkpoint
from ..errors import CheckpointError
from .format import WeightFormat
from .fp8 import Block, BlockFp8, ConvertedFp8, ScaledFp8
from .plain import Plain

Settings = dict[str, Any]  # a quantization_config, or a part of one

CONVERSIONS: dict[str, WeightFormat] = {"fp8": ConvertedFp8()}  # by `--quantization`
MODELOPT_FILE = "hf_quant_config.json"
MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
# Those of compressed-tensors' formats that store a matrix as `weight`, value by value.
UNPACKED_FORMATS = (None, "dense", "float-quantized", "naive-quantized", "mixed-precision")


def with_modelopt_file(config: Settings, checkpoint: Checkpoint) -> Settings:
    """config.json, completed from the file in which ModelOpt may name its algorithm instead."""
    match config.get("quantization_config"):
        case {"quant_algo": _}:
            return config
        case None | {"quant_method": "modelopt"} if own := checkpoint.read_json(MODELOPT_FILE):
            return config | {"quantization_config": own | {"quant_method": "modelopt"}}
    return config


def stored_format(quantization_config: Settings | None) -> WeightFormat:
    """Lists of targets and ignored layers are not read, because each module's tensors tell."""
    if not quantization_config:
        return Plain()
    implied = "modelopt" if "quant_algo" in quantization_config else None
    match quantization_config.get("quant_method", implied):
        case "fp8":
            block = quantization_config.get("weight_block_size")
            return BlockFp8(*_block("weight_block_size", block)) if block else ScaledFp8()
        case "compressed-tensors":
            return _compressed_tensors(quantization_config)
        case "modelopt":
            return _modelopt(quantization_config.get("quantization") or quantization_config)
        case other:
            raise _refusal(repr(other))


def running_format(stored: WeightFormat, quantization: str | None) -> WeightFormat:
    """A checkpoint that is quantised already is left as it was stored."""
    return CONVERSIONS[quantization] if quantization and not stored.name else stored


def _compressed_tensors(settings: Settings) -> WeightFormat:
    for option in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        if settings.get(option):
            raise _refusal(f"'compressed-tensors' with a {option}")
    groups = [*(settings.get("config_groups") or {}).values()]
    # A group without `weights` concerns only activations or the cache.
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        if variant := _unsupported_variant(scheme):
            raise _refusal(f"'compressed-tensors' with {variant}")
    for part in (settings, *groups):
        if part.get("format") not in UNPACKED_FORMATS:
            raise _refusal(f"'compressed-tensors' with the format {part['format']!r}")
    blocked = (scheme for scheme in schemes if scheme.get("strategy") == "block")
    blocks = {_block("block_structure", scheme["block_structure"]) for scheme in blocked}
    return ScaledFp8(tuple(sorted(blocks))) if schemes else Plain()


def _unsupported_variant(scheme: Settings) -> str | None:
    """An absent option has the default that compressed-tensors gives it."""
    bits, kind = scheme.get("num_bits", 8), scheme.get("type", "int")
    strategy = scheme.get("strategy") or ("group" if scheme.get("group_size") else "tensor")
    if (bits, kind) != (8, "float"):
        return f"{bits}-bit {kind} weights"
    if strategy not in ("tensor", "channel", "block"):
        return f"the strategy {strategy!r}"
    if not scheme.get("symmetric", True):
        return "asymmetric weights"
    return "dynamic weights" if scheme.get("dynamic") else None


def _modelopt(settings: Settings) -> WeightFormat:
    if "quant_algo" not in settings:
        raise CheckpointError(f"neither config.json nor {MODELOPT_FILE} has ModelOpt's quant_algo")
    algorithms = [settings["quant_algo"]]
    if algorithms == [None]:  # only the cache was calibrated
        return Plain()
    if algorithms == ["MIXED_PRECISION"]:
        algorithms = [layer["quant_algo"] for layer in settings["quantized_layers"].values()]
    for algorithm in algorithms:
        if str(algorithm).upper() not in MODELOPT_ALGORITHMS:
            raise _refusal(f"'modelopt' with the quant_algo {algorithm!r}")
    return ScaledFp8()


def _block(option: str, sizes: Any) -> Block:
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not is_pair or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"{option} {sizes}")
    return Block(*sizes)


def _refusal(found: str) -> CheckpointError:
    return CheckpointError(
        f"its quantization_config is for {found}, which is not supported; use an FP8 checkpoint "
        "with a scale for each tensor, channel or block, or an unquantised one with "
        "--quantization fp8"
    )
