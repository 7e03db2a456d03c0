"""How config.json reads for the families with experts: DeepSeek's, GLM's and Qwen3's."""

from collections.abc import Callable
from dataclasses import replace

from ...kernels.layout import Routing
from ..config import DecoderConfig, Experts, Indexer, Latent
from ..errors import CheckpointError
from ..layers.rope import yarn_logit_gain
from .plain import Json, llama

# What transformers assumes where config.json is silent.
V2_DEFAULTS = {"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "topk_method": "greedy"}
V3_DEFAULTS = {"first_k_dense_replace": 3, "norm_topk_prob": True}
LITE_DEFAULTS = {"first_k_dense_replace": 1, "rms_norm_eps": 1e-5}


def deepseek_v2(config: Json) -> DecoderConfig:
    return _deepseek(V2_DEFAULTS | config, _v2_routing, interleaved=True)


def deepseek_v3(config: Json) -> DecoderConfig:
    return _deepseek(V3_DEFAULTS | config, _v3_routing, bool(config.get("rope_interleave", True)))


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


def qwen3_moe(config: Json) -> DecoderConfig:
    base = llama(config)
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    step, plain = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    experts = Experts(
        count=config.get("num_local_experts") or config["num_experts"],
        width=config["moe_intermediate_size"],
        shared_width=0,
        routing=Routing(
            config["num_experts_per_tok"], normalized=bool(config.get("norm_topk_prob"))
        ),
        layers=tuple(at for at in range(base.layers) if at not in plain and (at + 1) % step == 0),
    )
    return replace(base, windows=(window,) * base.layers, qk_norm=True, experts=_checked(experts))


def _v2_routing(config: Json) -> Routing:
    routing = Routing(config["num_experts_per_tok"], factor=float(config["routed_scaling_factor"]))
    if config["topk_method"] == "group_limited_greedy":
        return replace(routing, groups=config["n_group"], kept_groups=config["topk_group"])
    if config["topk_method"] != "greedy":
        raise CheckpointError(f"topk_method {config['topk_method']!r} is not supported")
    return routing


def _v3_routing(config: Json) -> Routing:
    if config.get("scoring_func", "sigmoid") != "sigmoid":
        raise CheckpointError(f"scoring_func {config['scoring_func']!r} is not supported")
    return Routing(
        chosen=config["num_experts_per_tok"],
        sigmoid=True,
        groups=config["n_group"] or 1,
        kept_groups=config["topk_group"] or 1,
        normalized=bool(config["norm_topk_prob"]),
        factor=float(config["routed_scaling_factor"]),
    )


def _deepseek(
    config: Json, parse_routing: Callable[[Json], Routing], interleaved: bool
) -> DecoderConfig:
    if config.get("moe_layer_freq", 1) != 1:
        raise CheckpointError("a moe_layer_freq other than 1 is not supported")
    latent = Latent(
        rank=config["kv_lora_rank"],
        query_rank=config["q_lora_rank"],
        nope_dim=config["qk_nope_head_dim"],
        rope_dim=config["qk_rope_head_dim"],
        value=config["v_head_dim"],
        interleaved=interleaved,
    )
    base = llama(config | {"head_dim": latent.rope_dim})
    layers = range(config["first_k_dense_replace"], base.layers)
    if kinds := config.get("mlp_layer_types"):
        layers = _layers_of(kinds, base.layers, "mlp_layer_types", ("sparse",), ("dense",))
    experts = None
    if layers:
        count, width = config["n_routed_experts"], config["moe_intermediate_size"]
        shared = width * (config["n_shared_experts"] or 0)
        experts = _checked(Experts(count, width, shared, parse_routing(config), tuple(layers)))
    scale = (latent.nope_dim + latent.rope_dim) ** -0.5 * yarn_logit_gain(config)
    return replace(
        base,
        kv_heads=1,
        head_dim=latent.rank + latent.rope_dim,
        scales=(scale,) * base.layers,
        latent=latent,
        experts=experts,
    )


def _indexed(config: Json, kinds: list[str] | str, interleaved: bool) -> DecoderConfig:
    base = deepseek_v3(config | {"rope_interleave": True})
    layers = _layers_of(kinds, base.layers, "indexer_types", ("full", "F"), ("shared", "S"))
    if 0 not in layers:
        raise CheckpointError("the first layer shares an indexer, but none comes before it")
    if not config["q_lora_rank"]:
        raise CheckpointError("the indexer needs a q_lora_rank")
    sizes = (
        config["index_n_heads"],
        config["index_head_dim"],
        min(config["index_topk"], base.context),
    )
    if min(sizes) < 1 or config["index_head_dim"] < config["qk_rope_head_dim"]:
        raise CheckpointError("index_n_heads, index_head_dim or index_topk is too small")
    return replace(base, indexer=Indexer(*sizes, layers, interleaved))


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


def _checked(experts: Experts) -> Experts:
    routing = experts.routing
    size, left_over = divmod(experts.count, routing.groups)
    is_ranked = routing.sigmoid and routing.kept_groups < routing.groups
    room = size * min(routing.kept_groups, routing.groups)
    if left_over or (is_ranked and size < 2) or not 0 < routing.chosen <= room:
        raise CheckpointError(
            f"{routing.chosen} of {experts.count} experts cannot be chosen from "
            f"{routing.kept_groups} of {routing.groups} equal groups"
        )
    return experts
