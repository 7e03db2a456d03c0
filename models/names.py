"""What each family's tensors are called."""

import re
from dataclasses import dataclass, replace

# What a multimodal checkpoint may put before the names of its text half.
WRAPPER_ROOTS = ("model.language_model.", "language_model.")
# Tensors that text has no use for: a wrapper's other halves, layers that predict further tokens,
# buffers that older code saved, and scales for activations and caches, which are measured here.
IDLE_TENSORS = re.compile(
    r"^(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\."
    r"|^(model\.)?(audio_tower|embed_audio|embed_vision)\."
    r"|\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|\.(attn|attention)\.(masked_)?bias$"
    r"|\.(input|output|activation|q|k|v|kv|prob)_scale$"
)


@dataclass(frozen=True)
class ExpertNames:
    """The modules of a mixture, within its `block`."""

    block: str = "mlp"
    router: str = "gate"
    router_bias: str = "gate.e_score_correction_bias"
    up: tuple[str, str] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    shared: str = "shared_experts"
    shared_gate: str = "shared_expert_gate"


@dataclass(frozen=True)
class Names:
    """Module names in a checkpoint. Those in a tuple are fused into one product."""

    root: str  # which a checkpoint of the bare model leaves out
    embedding: str
    layer: str
    mixer_norm: str | None
    qkv: tuple[str, ...]
    out: str
    mlp_norm: str | None
    up: tuple[str, ...]  # a gated MLP's one module holds the gate first
    down: str
    final_norm: str
    head: str = "lm_head"
    positions: str | None = None  # a learned table, in place of RoPE
    mixer_output_norm: str | None = None
    mlp_output_norm: str | None = None
    layer_scalar: str | None = None  # multiplies the residual stream at the end of a layer
    head_norms: tuple[str, ...] = ()
    experts: ExpertNames = ExpertNames()
    draft_layers: bool = False  # layers past the last predict further tokens, and are not run
    transposed: bool = False  # layers store [in, out]
    qkv_by_head: bool = False  # each head's query, key and value lie together
    delta_by_key_head: bool = False  # and so do a recurrent layer's projections


LLAMA_NAMES = Names(
    root="model.",
    embedding="embed_tokens",
    layer="layers",
    mixer_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    final_norm="norm",
)
GEMMA_NAMES = replace(
    LLAMA_NAMES,
    mixer_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
GEMMA4_NAMES = replace(GEMMA_NAMES, layer_scalar="layer_scalar")
OLMO_NAMES = replace(GEMMA_NAMES, mixer_norm=None, mlp_norm=None)
GLM_NAMES = replace(LLAMA_NAMES, up=("mlp.gate_up_proj",))
GLM4_NAMES = replace(
    GLM_NAMES, mixer_output_norm="post_self_attn_layernorm", mlp_output_norm="post_mlp_layernorm"
)
PHI3_NAMES = replace(GLM_NAMES, qkv=("self_attn.qkv_proj",))
DEEPSEEK_NAMES = replace(LLAMA_NAMES, draft_layers=True)
QWEN2_MOE_NAMES = replace(LLAMA_NAMES, experts=ExpertNames(shared="shared_expert"))
QWEN3_NEXT_NAMES = replace(QWEN2_MOE_NAMES, delta_by_key_head=True)
MIXTRAL_NAMES = replace(
    LLAMA_NAMES, experts=ExpertNames("block_sparse_moe", up=("w1", "w3"), down="w2")
)
MINIMAX_NAMES = replace(
    DEEPSEEK_NAMES, experts=replace(MIXTRAL_NAMES.experts, router_bias="e_score_correction_bias")
)
GPT_NEOX_NAMES = Names(
    root="gpt_neox.",
    embedding="embed_in",
    layer="layers",
    mixer_norm="input_layernorm",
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
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    final_norm="ln_f",
    transposed=True,
)
