"""How config.json reads for the families that have grouped attention and one MLP."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ...kernels.layout import Activation
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..rope import Rope, rope_options
from ..spec import AttentionSpec, LayerSpec, MixerSpec, MlpSpec

Json = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation_of(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise CheckpointError(f"activation {name!r} is not supported")
    return ACTIVATIONS[name]


def require(config: Json, **only: Any) -> None:
    """Refuse any other value of these options."""
    for option, value in only.items():
        if config.get(option, value) != value:
            raise CheckpointError(f"{option} {config[option]!r} is not supported")


def layer_types(
    config: Json, layers: int, usual: Callable[[int], str], known: Iterable[str] = (FULL, SLIDING)
) -> list[str]:
    """The config's own list, or else what is `usual` for each layer of this family."""
    if not (types := config.get("layer_types")):
        return list(map(usual, range(layers)))
    if unknown := set(types) - set(known):
        raise CheckpointError(f"layer type {unknown.pop()!r} is not supported")
    if len(types) < layers:
        raise CheckpointError(f"layer_types has {len(types)} entries, for {layers} layers")
    return types[:layers]


def windows_of(
    config: Json, layers: int, slides: Callable[[int], bool] = lambda layer: False
) -> list[int | None]:
    """Each layer's window. `slides` tells which layers have one if the config does not."""
    types = layer_types(config, layers, lambda layer: SLIDING if slides(layer) else FULL)
    window = config["sliding_window"] if SLIDING in types else None
    if window is not None and not (isinstance(window, int) and window > 0):
        raise ValueError(f"sliding_window {window!r}")
    return [window if kind == SLIDING else None for kind in types]


def attention_of(config: Json, rope: Rope | None = None, **changes: Any) -> AttentionSpec:
    heads, dim = config["num_attention_heads"], head_dim_of(config)
    kv_heads, bias = config.get("num_key_value_heads") or heads, config.get("attention_bias", False)
    rope = rope or rope_of(config)
    usual = AttentionSpec(heads, kv_heads, dim, dim**-0.5, rope, qkv_bias=bias, out_bias=bias)
    return replace(usual, **changes)


def rope_of(config: Json, usual_channels: int | None = None) -> Rope:
    """usual_channels: that a head rotates if config.json states no share; else all"""
    share, dim = (config | rope_options(config)).get("partial_rotary_factor"), head_dim_of(config)
    channels = (usual_channels or dim) if share is None else int(dim * share)
    if not 0 < channels <= dim:
        raise ValueError(f"RoPE on {channels} of a head's {dim} channels")
    return Rope.from_config(config, channels)


def ropes_by_layer_type(config: Json, sliding_theta: float) -> tuple[Rope, Rope]:
    """Of full and of sliding layers. The older `rope_scaling` is for the full ones alone."""
    stated = config.get("rope_parameters") or {}
    if stated and not stated.keys() & {FULL, SLIDING}:
        raise CheckpointError(f"rope_parameters must be given for {FULL} and {SLIDING} apart")

    def rope(kind: str, theta: float, scaling: Json | None) -> Rope:
        own = (stated.get(kind) or {}) | (scaling or {})
        return rope_of(config | {"rope_theta": theta, "rope_scaling": None, "rope_parameters": own})

    full = rope(FULL, config["rope_theta"], config.get("rope_scaling"))
    return full, rope(SLIDING, sliding_theta, None)


def head_dim_of(config: Json) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def mlp_of(config: Json) -> MlpSpec:
    activation = activation_of(config.get("hidden_act", "silu"))
    return MlpSpec(config["intermediate_size"], activation, bias=config.get("mlp_bias", False))


def decoder_of(
    config: Json, mixers: Iterable[MixerSpec], mlp: MlpSpec | None = None
) -> DecoderConfig:
    mlp = mlp or mlp_of(config)
    layers = tuple(LayerSpec(mixer, mlp) for mixer in mixers)
    stretched = [layer.mixer.rope.context for layer in layers if layer.mixer.rope]
    return DecoderConfig(
        layers=layers,
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        context=max([config["max_position_embeddings"], *stretched]),
        tied_head=config.get("tie_word_embeddings", False),
        norm_eps=config.get("rms_norm_eps", 1e-6),
    )


def llama(
    config: Json, slides: Callable[[int], bool] = lambda layer: False, **changes: Any
) -> DecoderConfig:
    """changes: to its attention, for the families that differ in little else"""
    attention = attention_of(config, **changes)
    windows = windows_of(config, config["num_hidden_layers"], slides)
    return decoder_of(config, (replace(attention, window=window) for window in windows))


def qwen(config: Json, slides: Callable[[int], bool], **changes: Any) -> DecoderConfig:
    if chunks := config.get("dual_chunk_attention_config"):  # within one chunk, it changes nothing
        sizes = chunks["chunk_size"], chunks.get("original_max_position_embeddings")
        native = min(filter(None, (*sizes, config["max_position_embeddings"])))
        config = config | {"max_position_embeddings": native}
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    return llama(config | {"sliding_window": window}, slides, **changes)


def qwen2(config: Json) -> DecoderConfig:
    first_sliding = config.get("max_window_layers", 28)
    return qwen(config, lambda at: at >= first_sliding, qkv_bias=True, out_bias=False)


def qwen3(config: Json) -> DecoderConfig:
    first_sliding = config.get("max_window_layers", 28)
    return qwen({"head_dim": 128} | config, lambda at: at >= first_sliding, qk_norm="each_head")


def gpt_neox(config: Json) -> DecoderConfig:
    config = {"hidden_act": "gelu", "attention_bias": True} | config
    share = rope_options(config).get("partial_rotary_factor", config.get("rotary_pct", 0.25))
    theta = {"rope_theta": config.get("rotary_emb_base", 10_000.0)}
    rope = Rope.from_config(config | theta, int(head_dim_of(config) * share))
    attention, windows = attention_of(config, rope), windows_of(config, config["num_hidden_layers"])
    mixers = (replace(attention, window=window) for window in windows)
    return replace(
        decoder_of(config, mixers, replace(mlp_of(config), gated=False, bias=True)),
        norm="layer",
        norm_eps=config.get("layer_norm_eps", 1e-5),
        parallel_residual=config.get("use_parallel_residual", True),
    )


def gpt2(config: Json) -> DecoderConfig:
    hidden, heads = config["n_embd"], config["n_head"]
    activation = activation_of(config.get("activation_function", "gelu_new"))
    mlp = MlpSpec(config.get("n_inner") or 4 * hidden, activation, gated=False, bias=True)

    def layer(index: int, window: int | None) -> LayerSpec:
        scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0
        scale /= index + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        sizes = heads, heads, hidden // heads
        return LayerSpec(
            AttentionSpec(*sizes, scale, None, window, qkv_bias=True, out_bias=True), mlp
        )

    return DecoderConfig(
        layers=tuple(layer(*each) for each in enumerate(windows_of(config, config["n_layer"]))),
        vocabulary=config["vocab_size"],
        hidden=hidden,
        context=config["n_positions"],
        tied_head=config.get("tie_word_embeddings", True),
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        norm="layer",
    )
