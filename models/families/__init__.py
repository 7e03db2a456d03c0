"""What sets each family apart: how its config.json reads and what its tensors are called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..config import DecoderConfig
from ..errors import CheckpointError
from ..names import GEMMA_NAMES, GPT2_NAMES, GPT_NEOX_NAMES, LLAMA_NAMES, Names
from ..weights.choice import stored_format
from ..weights.format import WeightFormat
from . import gemma, mixtures, plain
from .plain import Json


@dataclass(frozen=True)
class Family:
    parse: Callable[[Json], DecoderConfig]
    names: Names = LLAMA_NAMES
    follows: tuple[str, ...] = ()  # of REFUSED_OPTIONS


class Architecture(NamedTuple):
    config: DecoderConfig
    names: Names
    format: WeightFormat  # as the weights are stored


FAMILIES = {  # keyed by the checkpoint's model_type
    "deepseek_v2": Family(mixtures.deepseek_v2),
    "deepseek_v3": Family(mixtures.deepseek_v3),
    "deepseek_v32": Family(mixtures.deepseek_v32),
    "gemma2": Family(
        gemma.gemma2, GEMMA_NAMES, ("attn_logit_softcapping", "final_logit_softcapping")
    ),
    "gemma3_text": Family(gemma.gemma3, GEMMA_NAMES, ("final_logit_softcapping",)),
    "glm4_moe_lite": Family(mixtures.glm4_moe_lite),
    "glm_moe_dsa": Family(mixtures.glm_moe_dsa),
    "gpt2": Family(plain.gpt2, GPT2_NAMES),
    "gpt_neox": Family(plain.gpt_neox, GPT_NEOX_NAMES),
    "llama": Family(plain.llama),
    "ministral": Family(plain.mistral),
    "mistral": Family(plain.mistral),
    "qwen2": Family(plain.qwen2),
    "qwen3": Family(plain.qwen3),
    "qwen3_moe": Family(mixtures.qwen3_moe),
}
# Multimodal models, with the family of their text half.
WRAPPERS = {"gemma3": "gemma3_text"}
WRAPPER_OPTIONS = (
    "dtype",
    "eos_token_id",
    "quantization",
    "quantization_config",
    "tie_word_embeddings",
    "torch_dtype",
)

# Each changes the mathematics, in a way that only some families follow, or none.
REFUSED_OPTIONS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "quantization",  # MLX's
    "use_bidirectional_attention",
)


def text_config(config: Json) -> Json:
    """A wrapper's text half, with what the wrapper says for both. Any other config as it is."""
    if not (model_type := WRAPPERS.get(str(config.get("model_type")))):
        return config
    if not isinstance(inner := config.get("text_config") or {}, dict):
        raise CheckpointError("config.json has a text_config that is no JSON object")
    outer = {name: config[name] for name in WRAPPER_OPTIONS if config.get(name) is not None}
    return inner | outer | {"model_type": model_type}


def parse_config(config: Json) -> Architecture:
    model_type = config.get("model_type")
    if not (family := FAMILIES.get(str(model_type))):
        known = ", ".join(sorted(FAMILIES | WRAPPERS))
        raise CheckpointError(f"model family {model_type!r} is not supported; these are: {known}")
    for option in REFUSED_OPTIONS:
        if config.get(option) and option not in family.follows:
            raise CheckpointError(f"config.json sets {option!r}, which is not supported")
    try:
        decoder = family.parse(config)
        if not decoder.layers:
            raise ValueError("it has no layers")
        return Architecture(decoder, family.names, stored_format(config.get("quantization_config")))
    except KeyError as missing:
        raise CheckpointError(f"config.json lacks {missing}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json has a value that makes no sense: {error}") from None
