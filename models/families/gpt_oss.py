"""How config.json reads for gpt-oss, and what its tensors and end tokens are called."""

from dataclasses import replace

from ...kernels.layout import ClampedSwiglu, Routing
from ..config import DecoderConfig
from ..names import LLAMA_NAMES
from ..spec import ExpertsSpec, LayerSpec
from ..weights.stacks import GptOssExperts
from .plain import Json, llama, require

NAMES = replace(LLAMA_NAMES, experts=GptOssExperts())
# Harmony ends a turn with an answer or with a call. `<|end|>` only ends a message within one.
END_TOKENS = ("<|return|>", "<|call|>")
# What transformers assumes where config.json is silent.
DEFAULTS = {
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rope_theta": 150_000.0,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Json) -> DecoderConfig:
    config = DEFAULTS | config | {"rope_parameters": config.get("rope_parameters") or YARN}
    require(config, hidden_act="silu")
    count, chosen = config["num_local_experts"], config["num_experts_per_tok"]
    if not 0 < chosen <= count:
        raise ValueError(f"num_experts_per_tok {chosen}, of {count} experts")
    activation = ClampedSwiglu(float(config["swiglu_limit"]))
    # A softmax over the best logits is the softmax over all, renormalised over those.
    routing = Routing(chosen, normalized=True)
    experts = ExpertsSpec(count, config["intermediate_size"], activation, routing)
    base = llama(config, lambda at: at % 2 == 0, sinks=True)
    return replace(base, layers=tuple(LayerSpec(mixer, experts) for mixer in base.mixers))
