"""Which format a checkpoint stores, and which it is run in."""

from collections.abc import Iterable
from typing import Any

from ..checkpoint import MODELOPT_FILE, Checkpoint
from ..errors import CheckpointError
from .format import WeightFormat
from .four_bit import FourBit, Scheme
from .fp8 import Block, BlockFp8, ConvertedFp8, ScaledFp8
from .plain import Plain
from .schemes import Awq, Gptq, Mxfp4, Nvfp4, PackQuantized
from .w8a8 import W8A8

Settings = dict[str, Any]  # a quantization_config, or a part of one

MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")
# These four are compressed-tensors'.
COMPRESSED_FORMATS = (
    *(None, "dense", "float-quantized", "naive-quantized", "mixed-precision"),
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)
SCHEME_DEFAULTS = {"num_bits": 8, "type": "int", "group_size": None, "symmetric": True}
STRATEGIES = {
    (8, "float"): ("tensor", "channel", "block"),
    (4, "int"): ("group", "channel"),
    (4, "float"): ("group", "tensor_group"),
}
COMPRESSED_FP4 = {16: Nvfp4("weight_packed", "weight_global_scale", divides=True), 32: Mxfp4()}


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
            return _fp8(quantization_config)
        case "awq":
            return _awq(quantization_config)
        case "gptq":
            return _gptq(quantization_config)
        case "mxfp4":
            return FourBit("mxfp4", (Mxfp4(),), only_experts=True)
        case "compressed-tensors":
            return _compressed_tensors(quantization_config)
        case "modelopt":
            return _modelopt(quantization_config.get("quantization") or quantization_config)
        case other:
            raise _refusal(repr(other))


def running_format(stored: WeightFormat, quantization: str | None) -> WeightFormat:
    """Weights that are quantised already are left as they were stored."""
    if quantization != W8A8.name:
        return ConvertedFp8() if quantization and not stored.name else stored
    if isinstance(stored, FourBit):
        raise CheckpointError(
            f"it has 4-bit weights ({stored.name}), and --quantization {W8A8.name} needs FP8 or "
            "unquantised ones; leave that flag out"
        )
    return W8A8(stored)


def _fp8(settings: Settings) -> WeightFormat:
    is_w8a8 = settings.get("activation_scheme") in ("dynamic", "static")
    if block := settings.get("weight_block_size"):
        return BlockFp8(*_block("weight_block_size", block), declares_fp8_activations=is_w8a8)
    return ScaledFp8(declares_fp8_activations=is_w8a8)


def _awq(settings: Settings) -> WeightFormat:
    stored = settings.get("version") or settings.get("format") or "gemm"
    stored = "llm-awq" if settings.get("backend") == "llm-awq" else str(stored).lower()
    _require("awq", "the version", stored, "gemm")
    _require("awq", "zero_point", settings.get("zero_point", True), True)
    return FourBit("awq", (Awq(_group_sizes("awq", settings)),), is_symmetric=False)


def _gptq(settings: Settings) -> WeightFormat:
    stored = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    stored = "marlin" if settings.get("is_marlin_format") else stored
    _require("gptq", "the format", stored, "gptq", "gptq_v2")
    scheme = Gptq(_group_sizes("gptq", settings), lowers_zeros=stored == "gptq")
    return FourBit("gptq", (scheme,), is_symmetric=settings.get("sym", True))


def _group_sizes(method: str, settings: Settings) -> tuple[int, ...]:
    """Of AWQ or GPTQ, with those that `dynamic` sets for some modules."""
    for option in ("adapter", "rotation"):
        if settings.get(option):
            raise _refusal(f"{method!r} with the option {option}")
    _require(method, "the pack_dtype", settings.get("pack_dtype", "int32"), "int32")
    dynamic = (settings.get("dynamic") or {}).items()
    parts = [settings, *(settings | own for names, own in dynamic if not names.startswith("-:"))]
    for part in parts:
        if (bits := part.get("bits")) != 4:
            raise _refusal(f"{method!r} with {f'{bits}-bit weights' if bits else 'no bits'}")
    return _checked_sizes(part.get("group_size", 128) for part in parts)


def _checked_sizes(sizes: Iterable[Any]) -> tuple[int, ...]:
    distinct = tuple(dict.fromkeys(sizes))
    for size in distinct:
        if not isinstance(size, int) or (size < 1 and size != -1):
            raise ValueError(f"group_size {size}")
    return distinct


def _compressed_tensors(settings: Settings) -> WeightFormat:
    for option in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        if settings.get(option):
            raise _refusal(f"'compressed-tensors' with a {option}")
    groups = [*(settings.get("config_groups") or {}).values()]
    # A group without `weights` concerns only activations or the cache.
    schemes = [SCHEME_DEFAULTS | group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        if variant := _unsupported_variant(scheme):
            raise _refusal(f"'compressed-tensors' with {variant}")
    for part in (settings, *groups):
        _require("compressed-tensors", "the format", part.get("format"), *COMPRESSED_FORMATS)
    blocked = (scheme for scheme in schemes if scheme.get("strategy") == "block")
    blocks = {_block("block_structure", scheme["block_structure"]) for scheme in blocked}
    inputs = (group.get("input_activations") or {} for group in groups if group.get("weights"))
    is_w8a8 = all((own.get("num_bits", 8), own.get("type")) == (8, "float") for own in inputs)
    fp8 = ScaledFp8(tuple(sorted(blocks)), declares_fp8_activations=is_w8a8)
    rest = fp8 if schemes else Plain()

    packed: list[Scheme] = []
    if integers := [scheme for scheme in schemes if scheme["type"] == "int"]:
        packed.append(PackQuantized(_checked_sizes(own["group_size"] or -1 for own in integers)))
    floats = [scheme for scheme in schemes if (scheme["num_bits"], scheme["type"]) == (4, "float")]
    packed += dict.fromkeys(COMPRESSED_FP4[scheme["group_size"]] for scheme in floats)
    if not packed:
        return rest
    name, is_symmetric = "int4" if integers else packed[0].kind, schemes[0]["symmetric"]
    return FourBit(name, tuple(packed), rest, is_symmetric)


def _unsupported_variant(scheme: Settings) -> str | None:
    bits, kind, size = scheme["num_bits"], scheme["type"], scheme["group_size"]
    strategy = scheme.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if (bits, kind) not in STRATEGIES:
        return f"{bits}-bit {kind} weights"
    if strategy not in STRATEGIES[bits, kind]:
        return f"the strategy {strategy!r} for {bits}-bit {kind} weights"
    if (bits, kind) == (4, "float") and size not in COMPRESSED_FP4:
        return f"4-bit float weights in groups of {size}"
    if kind == "float" and not scheme["symmetric"]:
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
    algorithms = [str(algorithm).upper() for algorithm in algorithms]
    for algorithm in algorithms:
        _require("modelopt", "the quant_algo", algorithm, *MODELOPT_FP8, *MODELOPT_NVFP4)
    if set(algorithms).isdisjoint(MODELOPT_NVFP4):
        return ScaledFp8(declares_fp8_activations=True)  # as both algorithms do
    return FourBit("nvfp4", (Nvfp4("weight", "weight_scale_2", divides=False),), ScaledFp8())


def _require(method: str, option: str, found: Any, *supported: Any) -> None:
    if found not in supported:
        raise _refusal(f"{method!r} with {option} {found!r}")


def _block(option: str, sizes: Any) -> Block:
    is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
    if not is_pair or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"{option} {sizes}")
    return Block(*sizes)


def _refusal(found: str) -> CheckpointError:
    return CheckpointError(
        f"its quantization_config is for {found}, which is not supported; use a checkpoint in FP8, "
        "4-bit AWQ or GPTQ, NVFP4 or MXFP4, or an unquantised one with --quantization fp8"
    )
