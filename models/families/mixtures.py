"""How config.json reads for the families with experts."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from ...kernels.layout import Routing
from ..config import DecoderConfig
from ..errors import CheckpointError
from ..rope import Rope, yarn_logit_gain
from ..spec import ExpertsSpec, IndexerSpec, LatentAttentionSpec, MixerSpec, MlpSpec
from .plain import FULL, Json, decoder_of, layer_types, llama, mlp_of, qwen, require, rope_of

# What transformers assumes where config.json is silent.
V2_DEFAULTS = {"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"}
V3_DEFAULTS = {"first_k_dense_replace": 3, "norm_topk_prob": True}
LITE_DEFAULTS = {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5}
GLM4_MOE_DEFAULTS = LITE_DEFAULTS | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000.0,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
MINIMAX_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196_608,
    "rope_theta": 5_000_000.0,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
QWEN2_MOE_DEFAULTS = {
    "num_key_value_heads": 16,
    "max_position_embeddings": 32_768,
    "max_window_layers": 28,
    "qkv_bias": True,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def deepseek_v2(config: Json) -> DecoderConfig:
    return _deepseek(V2_DEFAULTS | config, _v2_routing, _latent_layers(config, interleaved=True))


def deepseek_v3(config: Json) -> DecoderConfig:
    mixers = _latent_layers(config, bool(config.get("rope_interleave", True)))
    return _deepseek(V3_DEFAULTS | config, _v3_routing, mixers)


def glm4_moe_lite(config: Json) -> DecoderConfig:
    return deepseek_v3(LITE_DEFAULTS | config)


def deepseek_v32(config: Json) -> DecoderConfig:
    return _indexed(config, ["full"] * config["num_hidden_layers"], interleaved=False)


def glm_moe_dsa(config: Json) -> DecoderConfig:
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if not kinds:
        period, offset = config.get("index_topk_freq", 1), config.get("index_skip_topk_offset", 2)
        places = (max(at - offset + 1, 0) for at in range(config["num_hidden_layers"]))
        kinds = ["shared" if place % max(period, 1) else "full" for place in places]
    return _indexed({"rms_norm_eps": 1e-5} | config, kinds, interleaved=True)


def glm4_moe(config: Json) -> DecoderConfig:
    config = GLM4_MOE_DEFAULTS | config
    qk_norm = "each_head" if config.get("use_qk_norm") else None
    return _deepseek(config, _v3_routing, llama(config, qk_norm=qk_norm, out_bias=False).mixers)


def mixtral(config: Json) -> DecoderConfig:
    config = MIXTRAL_DEFAULTS | config
    return _all_experts(llama(config, lambda layer: True), config, sigmoid=False)


def minimax_m2(config: Json) -> DecoderConfig:
    config = MINIMAX_DEFAULTS | config
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    require(config, use_qk_norm=True, qk_norm_type="per_layer")
    # It was trained with `rotary_dim`, which transformers ignores.
    base = llama(config, rope=rope_of(config, config.get("rotary_dim")), qk_norm="all_heads")
    return _all_experts(base, config, sigmoid=True)


def qwen2_moe(config: Json) -> DecoderConfig:
    config = QWEN2_MOE_DEFAULTS | config
    sliding = range(0, config["max_window_layers"], 2)
    base = qwen(config, lambda at: at in sliding, qkv_bias=config["qkv_bias"], out_bias=False)
    shared = replace(mlp_of(config), width=config["shared_expert_intermediate_size"])
    return qwen_experts(base, config, shared if shared.width else None)


def qwen3_moe(config: Json) -> DecoderConfig:
    return qwen_experts(qwen(config, lambda layer: True, qk_norm="each_head"), config)


def _all_experts(base: DecoderConfig, config: Json, sigmoid: bool) -> DecoderConfig:
    mlp, count = mlp_of(config), config.get("num_experts") or config["num_local_experts"]
    routing = Routing(config["num_experts_per_tok"], sigmoid, normalized=True)
    experts = ExpertsSpec(count, mlp.width, mlp.activation, routing)
    return _with_experts(base, experts, range(len(base.layers)))


def qwen_experts(base: DecoderConfig, config: Json, shared: MlpSpec | None = None) -> DecoderConfig:
    step, plain = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    experts = ExpertsSpec(
        count=config.get("num_local_experts") or config["num_experts"],
        width=config["moe_intermediate_size"],
        activation=mlp_of(config).activation,
        routing=Routing(
            config["num_experts_per_tok"], normalized=bool(config.get("norm_topk_prob"))
        ),
        shared=shared,
        shared_gate=shared is not None,
    )
    layers = [at for at in range(step - 1, len(base.layers), step) if at not in plain]
    return _with_experts(base, experts, layers)


def _v2_routing(config: Json) -> Routing:
    require(config, scoring_func="softmax")
    routing = Routing(config["num_experts_per_tok"], factor=float(config["routed_scaling_factor"]))
    if config["topk_method"] == "group_limited_greedy":
        return replace(routing, groups=config["n_group"], kept_groups=config["topk_group"])
    if config["topk_method"] != "greedy":
        raise CheckpointError(f"topk_method {config['topk_method']!r} is not supported")
    return routing


def _v3_routing(config: Json) -> Routing:
    require(config, scoring_func="sigmoid")
    return Routing(
        chosen=config["num_experts_per_tok"],
        sigmoid=True,
        groups=config["n_group"] or 1,
        kept_groups=config["topk_group"] or 1,
        normalized=bool(config["norm_topk_prob"]),
        factor=float(config["routed_scaling_factor"]),
    )


def _latent_layers(config: Json, interleaved: bool, kind: str = FULL) -> list[LatentAttentionSpec]:
    nope_dim, rope_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent = LatentAttentionSpec(
        heads=config["num_attention_heads"],
        rank=config["kv_lora_rank"],
        query_rank=config["q_lora_rank"],
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=config["v_head_dim"],
        scale=(nope_dim + rope_dim) ** -0.5 * yarn_logit_gain(config),
        rope=Rope.from_config(config, rope_dim),
        interleaved=interleaved,
        bias=config.get("attention_bias", False),
    )
    types = layer_types(config, config["num_hidden_layers"], lambda layer: kind, {FULL, kind})
    return [latent] * len(types)


def _deepseek(
    config: Json, parse_routing: Callable[[Json], Routing], mixers: Sequence[MixerSpec]
) -> DecoderConfig:
    require(config, moe_layer_freq=1)
    base, mlp = decoder_of(config, mixers), mlp_of(config)
    layers = range(config["first_k_dense_replace"], len(mixers))
    if kinds := config.get("mlp_layer_types"):
        layers = _layers_of(kinds, len(mixers), "mlp_layer_types", ("sparse",), ("dense",))
    if not layers:
        return base
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    shared = config["n_shared_experts"]
    shared = replace(mlp, width=width * shared) if shared else None
    experts = ExpertsSpec(count, width, mlp.activation, parse_routing(config), shared)
    return _with_experts(base, experts, layers)


def _indexed(config: Json, kinds: list[str] | str, interleaved: bool) -> DecoderConfig:
    mixers = _latent_layers(config, interleaved=True, kind="deepseek_sparse_attention")
    owners = _layers_of(kinds, len(mixers), "indexer_types", ("full", "F"), ("shared", "S"))
    if 0 not in owners:
        raise CheckpointError("the first layer shares an indexer, but none comes before it")
    if not config["q_lora_rank"]:
        raise CheckpointError("the indexer needs a q_lora_rank")
    indexer = IndexerSpec(config["index_n_heads"], config["index_head_dim"], interleaved)
    tokens = min(config["index_topk"], mixers[0].rope.context)
    if min(indexer.heads, tokens) < 1 or indexer.dim < config["qk_rope_head_dim"]:
        raise CheckpointError("index_n_heads, index_head_dim or index_topk is too small")
    mixers = [
        replace(mixer, top_tokens=tokens, indexer=indexer if at in owners else None)
        for at, mixer in enumerate(mixers)
    ]
    return _deepseek(V3_DEFAULTS | config, _v3_routing, mixers)


def _layers_of(
    kinds: list[str] | str,
    layers: int,
    option: str,
    wanted: tuple[str, ...],
    others: tuple[str, ...],
) -> tuple[int, ...]:
    if len(kinds) < layers or not set(kinds) <= {*wanted, *others}:
        raise CheckpointError(f"{option} must be {wanted[0]!r} or {others[0]!r} for each layer")
    return tuple(at for at in range(layers) if kinds[at] in wanted)


def _with_experts(
    base: DecoderConfig, experts: ExpertsSpec, layers: Container[int]
) -> DecoderConfig:
    routing = experts.routing
    size, left_over = divmod(experts.count, routing.groups)
    is_ranked = routing.sigmoid and routing.kept_groups < routing.groups
    room = size * min(routing.kept_groups, routing.groups)
    if left_over or (is_ranked and size < 2) or not 0 < routing.chosen <= room:
        raise CheckpointError(
            f"{routing.chosen} of {experts.count} experts cannot be chosen from "
            f"{routing.kept_groups} of {routing.groups} equal groups"
        )
    specs = (replace(x, mlp=experts) if at in layers else x for at, x in enumerate(base.layers))
    return replace(base, layers=tuple(specs))
