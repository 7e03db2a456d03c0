"""What sets each family apart: how its config.json reads and what its tensors are called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .. import names
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..names import LLAMA_NAMES, Names
from ..weights.choice import stored_format
from ..weights.format import WeightFormat
from . import gemma, gemma4, gpt_oss, hybrids, mixtures, plain, variants
from .options import refuse_unfollowed
from .plain import Json


@dataclass(frozen=True)
class Family:
    parse: Callable[[Json], DecoderConfig]
    names: Names = LLAMA_NAMES
    follows: tuple[str, ...] = ()  # of the options that are otherwise refused
    end_tokens: tuple[str, ...] = ()  # that end a row even if the checkpoint does not say so


class Architecture(NamedTuple):
    config: DecoderConfig
    names: Names
    format: WeightFormat  # as the weights are stored


PARTIAL_ROPE = ("partial_rotary_factor",)
DUAL_CHUNKS = ("dual_chunk_attention_config",)
GEMMA_OPTIONS = ("final_logit_softcapping", "query_pre_attn_scalar")
GEMMA4_OPTIONS = ("final_logit_softcapping", "use_bidirectional_attention", *PARTIAL_ROPE)
FAMILIES = {  # keyed by the checkpoint's model_type
    "deepseek_v2": Family(mixtures.deepseek_v2),
    "deepseek_v3": Family(mixtures.deepseek_v3, names.DEEPSEEK_NAMES),
    "deepseek_v32": Family(mixtures.deepseek_v32, names.DEEPSEEK_NAMES),
    "gemma2": Family(gemma.gemma2, names.GEMMA_NAMES, (*GEMMA_OPTIONS, "attn_logit_softcapping")),
    "gemma3_text": Family(gemma.gemma3, names.GEMMA_NAMES, GEMMA_OPTIONS),
    "gemma4_text": Family(gemma4.gemma4, names.GEMMA4_NAMES, GEMMA4_OPTIONS),
    "glm": Family(variants.glm, names.GLM_NAMES, PARTIAL_ROPE),
    "glm4": Family(variants.glm, names.GLM4_NAMES, PARTIAL_ROPE),
    "glm4_moe": Family(mixtures.glm4_moe, names.DEEPSEEK_NAMES, PARTIAL_ROPE),
    "glm4_moe_lite": Family(mixtures.glm4_moe_lite, names.DEEPSEEK_NAMES),
    "glm_moe_dsa": Family(mixtures.glm_moe_dsa, names.DEEPSEEK_NAMES),
    "gpt2": Family(plain.gpt2, names.GPT2_NAMES),
    "gpt_neox": Family(plain.gpt_neox, names.GPT_NEOX_NAMES, PARTIAL_ROPE),
    "gpt_oss": Family(gpt_oss.gpt_oss, gpt_oss.NAMES, ("swiglu_limit",), gpt_oss.END_TOKENS),
    "granite": Family(variants.granite, follows=variants.GRANITE_MULTIPLIERS),
    "kimi_k2": Family(mixtures.deepseek_v3, names.DEEPSEEK_NAMES),
    "llama": Family(plain.llama),
    "minimax_m2": Family(mixtures.minimax_m2, names.MINIMAX_NAMES, (*PARTIAL_ROPE, "rotary_dim")),
    "ministral": Family(variants.mistral),
    "ministral3": Family(variants.ministral3, follows=("llama_4_scaling_beta",)),
    "mistral": Family(variants.mistral),
    "mixtral": Family(mixtures.mixtral, names.MIXTRAL_NAMES),
    "olmo2": Family(variants.olmo2, names.OLMO_NAMES),
    "olmo3": Family(variants.olmo3, names.OLMO_NAMES),
    "phi3": Family(variants.phi3, names.PHI3_NAMES, PARTIAL_ROPE),
    "qwen2": Family(plain.qwen2, follows=DUAL_CHUNKS),
    "qwen2_moe": Family(mixtures.qwen2_moe, names.QWEN2_MOE_NAMES, DUAL_CHUNKS),
    "qwen3": Family(plain.qwen3, follows=DUAL_CHUNKS),
    "qwen3_5_moe_text": Family(hybrids.qwen3_5_moe, names.QWEN2_MOE_NAMES, PARTIAL_ROPE),
    "qwen3_5_text": Family(hybrids.qwen3_5, follows=PARTIAL_ROPE),
    "qwen3_moe": Family(mixtures.qwen3_moe, follows=DUAL_CHUNKS),
    "qwen3_next": Family(hybrids.qwen3_next, names.QWEN3_NEXT_NAMES, PARTIAL_ROPE),
    "smollm3": Family(variants.smollm3, follows=("no_rope_layers",)),
}
# Multimodal models, with what holds for their text half if neither config says otherwise.
WRAPPERS: dict[str, Json] = {
    "gemma3": {"model_type": "gemma3_text", "tie_word_embeddings": True},
    "gemma4": {"model_type": "gemma4_text", "tie_word_embeddings": True},
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
}
WRAPPER_OPTIONS = (
    "dtype",
    "eos_token_id",
    "quantization",
    "quantization_config",
    "tie_word_embeddings",
    "torch_dtype",
)


def text_config(config: Json) -> Json:
    """A wrapper's text half, with what the wrapper says for both. Any other config as it is."""
    if not (usual := WRAPPERS.get(str(config.get("model_type")))):
        return config
    if not isinstance(inner := config.get("text_config") or {}, dict):
        raise CheckpointError("config.json has a text_config that is no JSON object")
    outer = {name: config[name] for name in WRAPPER_OPTIONS if config.get(name) is not None}
    return usual | inner | outer


def parse_config(config: Json) -> Architecture:
    model_type = config.get("model_type")
    if not (family := FAMILIES.get(str(model_type))):
        known = ", ".join(sorted(FAMILIES | WRAPPERS))
        raise CheckpointError(f"model family {model_type!r} is not supported; these are: {known}")
    refuse_unfollowed(config, family.follows)
    try:
        decoder = family.parse(config)
        if not decoder.layers:
            raise ValueError("it has no layers")
        return Architecture(decoder, family.names, stored_format(config.get("quantization_config")))
    except KeyError as missing:
        raise CheckpointError(f"config.json lacks {missing}") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json has a value that makes no sense: {error}") from None
