"""What sets each family apart: how its config.json reads and what its tensors are called."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..kernels.layout import Activation
from .config import DecoderConfig
from .errors import CheckpointError
from .rope import Rope, rope_options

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


@dataclass(frozen=True)
class Names:
    """Module names in a checkpoint. Those in a tuple are fused into one product."""

    root: str  # which a checkpoint of the bare model leaves out
    embedding: str
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str
    up: tuple[str, ...]
    down: str
    final_norm: str
    head: str = "lm_head"
    positions: str = ""
    head_norms: tuple[str, ...] = ()
    transposed: bool = False  # layers store [in, out]
    qkv_by_head: bool = False  # each head's query, key and value lie together


@dataclass(frozen=True)
class Family:
    parse: Callable[[Json], DecoderConfig]
    names: Names


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported")
    return ACTIVATIONS[name]


def _llama(config: Json) -> DecoderConfig:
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


def _mistral(config: Json) -> DecoderConfig:
    base = _llama({"num_key_value_heads": 8} | config)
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


def _qwen2(config: Json) -> DecoderConfig:
    return replace(_llama(config), windows=_qwen_windows(config), qkv_bias=True, out_bias=False)


def _qwen3(config: Json) -> DecoderConfig:
    return replace(_llama({"head_dim": 128} | config), windows=_qwen_windows(config), qk_norm=True)


def _gpt_neox(config: Json) -> DecoderConfig:
    base = _llama({"hidden_act": "gelu", "attention_bias": True} | config)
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


def _gpt2(config: Json) -> DecoderConfig:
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


LLAMA_NAMES = Names(
    root="model.",
    embedding="embed_tokens",
    layer="layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    final_norm="norm",
)
GPT_NEOX_NAMES = Names(
    root="gpt_neox.",
    embedding="embed_in",
    layer="layers",
    attention_norm="input_layernorm",
    qkv=("attention.query_key_value",),
    out="attention.dense",
    mlp_norm="post_attention_layernorm",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    final_norm="final_layer_norm",
    head="embed_out",
    qkv_by_head=True,
)
GPT2_NAMES = Names(
    root="transformer.",
    embedding="wte",
    positions="wpe",
    layer="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    final_norm="ln_f",
    transposed=True,
)

FAMILIES = {  # keyed by the checkpoint's model_type
    "gpt2": Family(_gpt2, GPT2_NAMES),
    "gpt_neox": Family(_gpt_neox, GPT_NEOX_NAMES),
    "llama": Family(_llama, LLAMA_NAMES),
    "mistral": Family(_mistral, LLAMA_NAMES),
    "qwen2": Family(_qwen2, LLAMA_NAMES),
    "qwen3": Family(_qwen3, LLAMA_NAMES),
}

# Each changes the mathematics in a way that the decoder does not follow.
REFUSED_OPTIONS = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "dual_chunk_attention_config",
    "final_logit_softcapping",
    "quantization_config",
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
        return family.parse(config), family.names
    except KeyError as missing:
        raise CheckpointError(f"config.json lacks {missing}") from None
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise CheckpointError(f"config.json has a value that makes no sense: {error}") from None
