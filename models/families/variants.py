"""How config.json reads for the families that are Llama with a change or two."""

from dataclasses import replace

from ..config import DecoderConfig
from ..errors import CheckpointError
from ..rope import QueryGrowth, rope_options
from .plain import Json, attention_of, decoder_of, llama, rope_of, ropes_by_layer_type, windows_of

# What transformers assumes where config.json is silent.
MISTRAL_DEFAULTS = {  # a wrapper's text_config may leave out even the sizes
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
MINISTRAL3_DEFAULTS = MISTRAL_DEFAULTS | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "attention_factor": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
GLM_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1.5625e-7,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
}
PHI3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
OLMO2_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
OLMO3_DEFAULTS = OLMO2_DEFAULTS | {"rope_theta": 500_000.0, "sliding_window": 4096}
SMOLLM3_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2_000_000.0,
    "no_rope_layer_interval": 4,
    "sliding_window": None,
    "tie_word_embeddings": True,
}
GRANITE_MULTIPLIERS = (
    "attention_multiplier",
    "embedding_multiplier",
    "logits_scaling",
    "residual_multiplier",
)
GRANITE_DEFAULTS = {"max_position_embeddings": 2048} | dict.fromkeys(GRANITE_MULTIPLIERS, 1.0)


def mistral(config: Json) -> DecoderConfig:
    return llama(MISTRAL_DEFAULTS | config, lambda layer: True)


def ministral3(config: Json) -> DecoderConfig:
    config = MINISTRAL3_DEFAULTS | config
    rope, options = rope_of(config), rope_options(config)
    if beta := options.get("llama_4_scaling_beta"):
        growth = QueryGrowth(beta, options["original_max_position_embeddings"])
        rope = replace(rope, query_growth=growth)
    return llama(config, lambda layer: True, rope=rope)


def glm(config: Json) -> DecoderConfig:
    return llama(GLM_DEFAULTS | config, interleaved=True, out_bias=False)


def phi3(config: Json) -> DecoderConfig:
    config = PHI3_DEFAULTS | config
    options = rope_options(config)
    if options.get("rope_type", options.get("type")) in ("su", "yarn"):  # longrope's older names
        config["rope_scaling"] = options | {"rope_type": "longrope"}
    # Several state a window that is longer than their context. Those layers are full ones.
    slides = (config["sliding_window"] or 0) < config["max_position_embeddings"]
    return llama(config, lambda layer: slides)


def olmo2(config: Json) -> DecoderConfig:
    return llama(OLMO2_DEFAULTS | config, qk_norm="all_heads")


def olmo3(config: Json) -> DecoderConfig:
    config = OLMO3_DEFAULTS | config
    ropes = ropes_by_layer_type(config, config["rope_theta"])
    full, sliding = (attention_of(config, rope, qk_norm="all_heads") for rope in ropes)
    windows = windows_of(config, config["num_hidden_layers"], lambda at: (at + 1) % 4 > 0)
    return decoder_of(config, (replace(sliding, window=size) if size else full for size in windows))


def smollm3(config: Json) -> DecoderConfig:
    config = SMOLLM3_DEFAULTS | config
    layers, period = config["num_hidden_layers"], config["no_rope_layer_interval"]
    # Despite the name, 1 means that a layer has RoPE.
    rotates = config.get("no_rope_layers") or [(at + 1) % period for at in range(layers)]
    if len(rotates) < layers:
        raise CheckpointError(f"no_rope_layers has {len(rotates)} entries, for {layers} layers")
    usual, slides = attention_of(config), bool(config.get("use_sliding_window"))
    mixers = (
        replace(usual, rope=usual.rope if rotates[at] else None, window=window)
        for at, window in enumerate(windows_of(config, layers, lambda x: slides and not rotates[x]))
    )
    return decoder_of(config, mixers)


def granite(config: Json) -> DecoderConfig:
    config = GRANITE_DEFAULTS | config
    base, step = llama(config, scale=config["attention_multiplier"]), config["residual_multiplier"]
    # Granite scales each block's output by `step`. Keeping the residual divided by `step` is the
    # same and costs nothing: only norms read it, and the scale reaches them through epsilon alone.
    return replace(
        base,
        embedding_scale=config["embedding_multiplier"] / step,
        norm_eps=base.norm_eps / step**2,
        logit_divisor=config["logits_scaling"],
    )
