"""How config.json reads for Qwen3.5 and Qwen3-Next, in which most layers are recurrent."""

from dataclasses import replace

from ...kernels.delta_layout import DeltaSizes
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..spec import DeltaNetSpec
from .mixtures import qwen_experts
from .plain import FULL, Json, attention_of, decoder_of, layer_types, mlp_of, require

LINEAR = "linear_attention"
MOST_TAPS = 16
# What transformers assumes where config.json is silent.
QWEN3_5_DEFAULTS = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
QWEN3_5_MOE_DEFAULTS = QWEN3_5_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
QWEN3_NEXT_DEFAULTS = QWEN3_5_MOE_DEFAULTS | {
    "vocab_size": 151_936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}


def qwen3_5(config: Json) -> DecoderConfig:
    config = QWEN3_5_DEFAULTS | config
    require(config, attn_output_gate=True)
    period = config["full_attention_interval"]
    types = layer_types(
        config,
        config["num_hidden_layers"],
        lambda at: LINEAR if (at + 1) % period else FULL,
        known=(FULL, LINEAR),
    )
    if FULL not in types:
        raise CheckpointError(f"a model with no {FULL} layer is not supported")
    attention = attention_of(config, qk_norm="each_head", output_gate=True)
    mixers = {FULL: attention, LINEAR: _delta_net(config)}
    return replace(decoder_of(config, (mixers[kind] for kind in types)), norm="rms_offset")


def qwen3_5_moe(config: Json) -> DecoderConfig:
    always = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None}
    return qwen3_next(QWEN3_5_MOE_DEFAULTS | config | always)


def qwen3_next(config: Json) -> DecoderConfig:
    config = QWEN3_NEXT_DEFAULTS | config
    shared = replace(mlp_of(config), width=config["shared_expert_intermediate_size"])
    return qwen_experts(qwen3_5(config), config, shared if shared.width else None)


def _delta_net(config: Json) -> DeltaNetSpec:
    for option in ("hidden_act", "output_gate_type"):
        if config.get(option) not in (None, "silu", "swish"):
            raise CheckpointError(f"{option} {config[option]!r} is not supported")
    for option in ("linear_key_head_dim", "linear_value_head_dim"):
        if config[option] not in (16, 32, 64, 128):
            raise CheckpointError(f"{option} must be 16, 32, 64 or 128")
    sizes = DeltaSizes(
        key_heads=config["linear_num_key_heads"],
        value_heads=config["linear_num_value_heads"],
        key_dim=config["linear_key_head_dim"],
        value_dim=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )
    if min(sizes) < 1 or sizes.value_heads % sizes.key_heads:
        raise CheckpointError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    if not 2 <= sizes.taps <= MOST_TAPS:
        raise CheckpointError(f"linear_conv_kernel_dim must be from 2 to {MOST_TAPS}")
    return DeltaNetSpec(sizes)
