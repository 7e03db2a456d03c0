"""How config.json reads for Gemma 2 and Gemma 3."""

from dataclasses import replace

from ..config import DecoderConfig
from ..spec import AttentionSpec, MlpSpec
from .plain import Json, activation_of, attention_of, decoder_of, ropes_by_layer_type, windows_of

# What transformers assumes where config.json is silent. Published Gemma 3 configs lean on it.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA2_DEFAULTS = DEFAULTS | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
GEMMA3_DEFAULTS = DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "sliding_window_pattern": 6,
}


def gemma2(config: Json) -> DecoderConfig:
    config = GEMMA2_DEFAULTS | config
    attention = attention_of(config, logit_cap=config["attn_logit_softcapping"])
    return _gemma(config, attention, attention, period=2)


def gemma3(config: Json) -> DecoderConfig:
    config = GEMMA3_DEFAULTS | config
    ropes = ropes_by_layer_type(config, config["rope_local_base_freq"])
    full, sliding = (attention_of(config, rope, qk_norm="each_head") for rope in ropes)
    return _gemma(config, full, sliding, config["sliding_window_pattern"])


def _gemma(config: Json, full: AttentionSpec, sliding: AttentionSpec, period: int) -> DecoderConfig:
    """The last layer of each `period` is a full one."""
    windows = windows_of(config, config["num_hidden_layers"], lambda at: (at + 1) % period > 0)
    scale = config["query_pre_attn_scalar"] ** -0.5
    mixers = (replace(sliding if size else full, window=size, scale=scale) for size in windows)
    activation = activation_of(config.get("hidden_activation") or "gelu_pytorch_tanh")
    return replace(
        decoder_of(config, mixers, MlpSpec(config["intermediate_size"], activation)),
        norm="rms_offset",
        embedding_scale=config["hidden_size"] ** 0.5,
        rounds_embedding_scale=True,
        logit_cap=config.get("final_logit_softcapping"),
    )
