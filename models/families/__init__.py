"""What sets each family apart: how its config.json reads and what its tensors are called."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..config import DecoderConfig
from ..errors import CheckpointError
from . import mixtures, plain
from .names import GPT2_NAMES, GPT_NEOX_NAMES, LLAMA_NAMES, Names
from .plain import Json


@dataclass(frozen=True)
class Family:
    parse: Callable[[Json], DecoderConfig]
    names: Names


FAMILIES = {  # keyed by the checkpoint's model_type
    "deepseek_v2": Family(mixtures.deepseek_v2, LLAMA_NAMES),
    "deepseek_v3": Family(mixtures.deepseek_v3, LLAMA_NAMES),
    "deepseek_v32": Family(mixtures.deepseek_v32, LLAMA_NAMES),
    "glm4_moe_lite": Family(mixtures.glm4_moe_lite, LLAMA_NAMES),
    "glm_moe_dsa": Family(mixtures.glm_moe_dsa, LLAMA_NAMES),
    "gpt2": Family(plain.gpt2, GPT2_NAMES),
    "gpt_neox": Family(plain.gpt_neox, GPT_NEOX_NAMES),
    "llama": Family(plain.llama, LLAMA_NAMES),
    "mistral": Family(plain.mistral, LLAMA_NAMES),
    "qwen2": Family(plain.qwen2, LLAMA_NAMES),
    "qwen3": Family(plain.qwen3, LLAMA_NAMES),
    "qwen3_moe": Family(mixtures.qwen3_moe, LLAMA_NAMES),
}

# Each changes the mathematics in a way that the decoder does not follow.
REFUSED_OPTIONS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "quantization",  # MLX's
)


def parse_config(config: Json) -> tuple[DecoderConfig, Names]:
    model_type = config.get("model_type")
    if model_type not in FAMILIES:
        raise CheckpointError(
            f"model family {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    for option in REFUSED_OPTIONS:
        if config.get(option):
            raise CheckpointError(f"config.json sets {option!r}, which is not supported")
    family = FAMILIES[model_type]
    try:
        return replace(family.parse(config), fp8_block=_fp8_block(config)), family.names
    except KeyError as missing:
        raise CheckpointError(f"config.json lacks {missing}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json has a value that makes no sense: {error}") from None


def _fp8_block(config: Json) -> tuple[int, int] | None:
    if not (stored := config.get("quantization_config")):
        return None
    method = stored.get("quant_method")
    if method != "fp8" or not stored.get("weight_block_size"):
        found = "'fp8' without a weight_block_size" if method == "fp8" else repr(method)
        raise CheckpointError(
            f"its quantization_config is for {found}, which is not supported; use a block-scaled "
            "FP8 checkpoint, or an unquantised one with --quantization fp8"
        )
    rows, columns = stored["weight_block_size"]
    if not all(isinstance(size, int) and size > 0 for size in (rows, columns)):
        raise ValueError(f"weight_block_size {stored['weight_block_size']}")
    return rows, columns
