"""How config.json reads for Gemma 4."""

from dataclasses import replace

from ...kernels.layout import Routing
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..rope import Rope
from ..spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec
from .plain import (
    FULL,
    SLIDING,
    Json,
    activation_of,
    attention_of,
    decoder_of,
    layer_types,
    require,
    windows_of,
)

# What transformers assumes where config.json is silent.
DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
}
ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}
PERIOD = 6  # layers, of which the last is a full one
HEAD_OPTIONS = {"head_dim", "num_key_value_heads"}


def gemma4(config: Json) -> DecoderConfig:
    config = DEFAULTS | config
    if config.get("use_bidirectional_attention"):  # within an image, it leaves text causal
        require(config, use_bidirectional_attention="vision")
    mixers = _mixers(config)
    mlp = MlpSpec(config["intermediate_size"], activation_of(config["hidden_activation"]))
    wide = replace(mlp, width=2 * mlp.width) if config.get("use_double_wide_mlp") else mlp
    experts = _experts(config, mlp) if config.get("enable_moe_block") else None
    inputs = replace(mlp, width=config["hidden_size_per_layer_input"])
    if inputs.width:
        require(config, vocab_size_per_layer_input=config["vocab_size"])
    return replace(
        decoder_of(config, mixers, mlp),
        layers=tuple(LayerSpec(x, mlp if x.lender is None else wide, experts) for x in mixers),
        embedding_scale=config["hidden_size"] ** 0.5,
        rounds_embedding_scale=True,
        logit_cap=config.get("final_logit_softcapping"),
        layer_inputs=inputs if inputs.width else None,
    )


def _mixers(config: Json) -> list[AttentionSpec]:
    count, shared = config["num_hidden_layers"], config["num_kv_shared_layers"]
    types = layer_types(config, count, lambda at: SLIDING if (at + 1) % PERIOD else FULL)
    types = [*types[:-1], FULL]  # whatever the config says, as in transformers
    windows = windows_of(config | {"layer_types": types}, count)
    if not 0 <= shared < count:
        raise ValueError(f"num_kv_shared_layers {shared}")
    lenders = {kind: at for at, kind in enumerate(types[: count - shared])}
    if unserved := set(types) - lenders.keys():
        raise CheckpointError(f"num_kv_shared_layers leaves no {min(unserved)} layer with a cache")
    usual = {kind: _attention(config, kind, types) for kind in lenders}
    return [
        replace(usual[kind], window=window, lender=lenders[kind] if at >= count - shared else None)
        for at, (kind, window) in enumerate(zip(types, windows, strict=True))
    ]


def _attention(config: Json, kind: str, types: list[str]) -> AttentionSpec:
    config = config | _heads(config, kind, types)
    return attention_of(
        config,
        _rope(config, kind),
        scale=1.0,
        qk_norm="each_head",
        norms_values=True,
        values_from_keys=kind == FULL and bool(config["attention_k_eq_v"]),
    )


def _heads(config: Json, kind: str, types: list[str]) -> Json:
    """What sets this type of layer apart. transformers saves it otherwise than it is published."""
    if "per_layer_config" not in config:
        heads = config["attention_k_eq_v"] and config.get("num_global_key_value_heads")
        full = {"num_key_value_heads": heads or config["num_key_value_heads"]}
        return full | {"head_dim": config["global_head_dim"]} if kind == FULL else {}
    by_layer = {int(at): own for at, own in (config["per_layer_config"] or {}).items()}
    first, *others = (by_layer.get(at, {}) for at, own in enumerate(types) if own == kind)
    if any(other != first for other in others):
        raise CheckpointError(f"per_layer_config must be the same for every {kind} layer")
    if unknown := first.keys() - HEAD_OPTIONS:
        raise CheckpointError(f"{min(unknown)!r} is not supported in per_layer_config")
    return first


def _rope(config: Json, kind: str) -> Rope:
    if config.get("rope_scaling") or kind not in (stated := config.get("rope_parameters") or ROPES):
        raise CheckpointError(f"rope_parameters must be given for {FULL} and {SLIDING} apart")
    options, dim = stated[kind], config["head_dim"]
    share = (config | options).get("partial_rotary_factor") or 1
    if options.get("rope_type") != "proportional":
        require({"partial_rotary_factor": share}, partial_rotary_factor=1)
        return Rope.from_config(config | {"rope_parameters": options}, dim)
    # Of the pairs of a whole head, only the fastest turn.
    linear = {"factor": 1.0} | options | {"rope_type": "linear"}
    whole = Rope.from_config(config | {"rope_parameters": linear}, dim)
    if not 0 < (pairs := int(share * dim // 2)) <= dim // 2:
        raise ValueError(f"partial_rotary_factor {share}")
    return replace(whole, frequencies=whole.frequencies[:pairs], spread=True)


def _experts(config: Json, mlp: MlpSpec) -> ExpertsSpec:
    count, chosen = config["num_experts"], config["top_k_experts"]
    if not 0 < chosen <= count:
        raise ValueError(f"top_k_experts {chosen}, of {count} experts")
    routing = Routing(chosen, normalized=True)
    return ExpertsSpec(count, int(config["moe_intermediate_size"]), mlp.activation, routing)
