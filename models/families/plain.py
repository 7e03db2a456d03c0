"""How config.json reads for the families that have grouped attention and one MLP."""

from dataclasses import replace
from typing import Any

from ...kernels.layout import Activation
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..layers.rope import Rope, rope_options

Json = dict[str, Any]

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported")
    return ACTIVATIONS[name]


def llama(config: Json) -> DecoderConfig:
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    context, theta = config["max_position_embeddings"], config.get("rope_theta", 10_000.0)
    rope = Rope.from_config(config, head_dim, context, theta)
    return DecoderConfig(
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        mlp=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        context=rope.context,
        windows=(None,) * layers,
        scales=(head_dim**-0.5,) * layers,
        rope=rope,
        activation=_activation(config.get("hidden_act", "silu")),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        tied_head=config.get("tie_word_embeddings", False),
        qkv_bias=config.get("attention_bias", False),
        out_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
    )


def mistral(config: Json) -> DecoderConfig:
    base = llama({"num_key_value_heads": 8} | config)
    return replace(base, windows=(config.get("sliding_window", 4096),) * base.layers)


def _qwen_windows(config: Json) -> tuple[int | None, ...]:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    if not config.get("layer_types"):
        first = config.get("max_window_layers", 28)
        return tuple(window if at >= first else None for at in range(config["num_hidden_layers"]))
    by_type = {"full_attention": None, "sliding_attention": window}
    if unknown := set(config["layer_types"]) - set(by_type):
        raise CheckpointError(f"layer type {unknown.pop()!r} is not supported")
    return tuple(by_type[kind] for kind in config["layer_types"])


def qwen2(config: Json) -> DecoderConfig:
    return replace(llama(config), windows=_qwen_windows(config), qkv_bias=True, out_bias=False)


def qwen3(config: Json) -> DecoderConfig:
    return replace(llama({"head_dim": 128} | config), windows=_qwen_windows(config), qk_norm=True)


def gpt_neox(config: Json) -> DecoderConfig:
    base = llama({"hidden_act": "gelu", "attention_bias": True} | config)
    share = rope_options(config).get("partial_rotary_factor", config.get("rotary_pct", 0.25))
    channels, theta = int(base.head_dim * share), config.get("rotary_emb_base", 10_000.0)
    return replace(
        base,
        rope=Rope.from_config(config, channels, config["max_position_embeddings"], theta),
        norm_eps=config.get("layer_norm_eps", 1e-5),
        parallel_residual=config.get("use_parallel_residual", True),
        gated=False,
        layer_norm=True,
        mlp_bias=True,
    )


def gpt2(config: Json) -> DecoderConfig:
    hidden, heads, layers = config["n_embd"], config["n_head"], config["n_layer"]
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)
    return DecoderConfig(
        vocabulary=config["vocab_size"],
        hidden=hidden,
        mlp=config.get("n_inner") or 4 * hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        context=config["n_positions"],
        windows=(None,) * layers,
        scales=tuple(scale / (at + 1) if by_depth else scale for at in range(layers)),
        rope=None,
        activation=_activation(config.get("activation_function", "gelu_new")),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        tied_head=config.get("tie_word_embeddings", True),
        gated=False,
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
