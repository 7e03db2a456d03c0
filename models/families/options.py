"""Options of config.json that change the mathematics, and that only some families follow.

An option that brings tensors of its own need not be here: those are reported as unused.
"""

from collections.abc import Container, Iterator
from typing import Any

from ..errors import CheckpointError
from .plain import Json

NEUTRAL_VALUES = {  # with which, as with null, an option changes nothing
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": 0,
    "attention_multiplier": None,
    "attn_logit_softcapping": 0,
    "clip_qkv": 0,
    "dual_chunk_attention_config": {},
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "is_causal": True,
    "llama_4_scaling": {},
    "llama_4_scaling_beta": 0,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": [],
    "partial_rotary_factor": 1,
    "quantization": {},  # MLX's
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rotary_dim": None,
    "scale_depth": None,
    "scale_emb": 1,
    "swiglu_limit": 0,
    "use_bidirectional_attention": False,
}


def refuse_unfollowed(config: Json, followed: Container[str]) -> None:
    for option, value in _options(config):
        is_set = option in NEUTRAL_VALUES and value not in (None, NEUTRAL_VALUES[option])
        if is_set and option not in followed:
            raise CheckpointError(
                f"config.json sets {option!r}, which is not supported for {config['model_type']}"
            )


def _options(config: Json) -> Iterator[tuple[str, Any]]:
    """With those of RoPE, which may be nested by layer type."""
    for option, value in config.items():
        yield option, value
        if isinstance(value, dict) and option.startswith(("rope_", "full_", "sliding_")):
            yield from _options(value)
