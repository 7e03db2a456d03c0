"""Tiny random checkpoints saved by transformers, and copies of real ones."""

import copy
import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
VOCABULARY = 256
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LATENT = SIZES | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
YARN = {
    "rope_parameters": STRETCHED | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.707}
}
# With fewer heads, ReLU leaves many scores at exactly 0, and ties decide.
INDEXED = LATENT | {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 8}
# The caps bite, and the scale is not that of the head size.
GEMMA = GROUPED | {"head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window": 21}
# Tied to its scaled embeddings, a random head would only repeat the last token.
UNTIED = {"tie_word_embeddings": False}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
    },
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
MINISTRAL3 = GROUPED | {
    "head_dim": 24,
    "rope_parameters": STRETCHED
    | {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    | {"factor": 32.0, "original_max_position_embeddings": 16},
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.5, 6.0, 11.0, 20.0],
}
UNPADDED = GROUPED | {"pad_token_id": None}  # their usual one is past this vocabulary
# No two sizes are alike, so that none can stand for another.
HYBRID = GROUPED | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
# Its last layer is recurrent, and follows one that sparse decoding reads.
ALTERNATING = HYBRID | {"num_hidden_layers": 3, "full_attention_interval": 2}
HYBRID_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
GEMMA4 = GROUPED | {"sliding_window": 21, "final_logit_softcapping": 4.0, "rms_norm_eps": 1e-3}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4_VISION = {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}
# As E2B: the full layers' entries are the larger, and the last layers borrow their caches.
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCABULARY,
}
# As 26B-A4B: the window layers' entries are the larger.
GEMMA4_EXPERTS = GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": [FULL, SLIDING, FULL],
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
CONFIGS = {
    "deepseek-v2": ("deepseek_v2", LATENT | {"q_lora_rank": None, "attention_bias": True}),
    "deepseek-v2-groups": ("deepseek_v2", LATENT | YARN | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", LATENT | YARN | {"attention_bias": True}),
    "deepseek-v3-halves": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "deepseek-v32": ("deepseek_v32", INDEXED | YARN),
    "gemma2": (
        "gemma2",
        GEMMA | UNTIED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": ("gemma3_text", GEMMA3 | UNTIED),
    "gemma3-wrapped": (
        "gemma3",
        {"text_config": GEMMA3, "vision_config": VISION | {"image_size": 28, "patch_size": 14}}
        | {"mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_text", GEMMA4_SMALL | UNTIED),
    "gemma4-moe-wrapped": (
        "gemma4",
        {"text_config": GEMMA4_EXPERTS | UNTIED, "vision_config": VISION | GEMMA4_VISION} | UNTIED,
    ),
    "glm-dsa": ("glm_moe_dsa", INDEXED | {"index_topk_pattern": "FSF"}),
    "glm-lite": ("glm4_moe_lite", LATENT | {"mlp_layer_types": ["sparse", "dense", "sparse"]}),
    "glm": ("glm", UNPADDED | {"head_dim": 24}),
    "glm4": ("glm4", UNPADDED | {"head_dim": 24}),
    "glm4-moe": (
        "glm4_moe",
        GROUPED
        | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, "n_group": 2}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"routed_scaling_factor": 2.5},
    ),
    "gpt-oss": (
        "gpt_oss",
        GROUPED
        | {"num_hidden_layers": 3, "head_dim": 24, "sliding_window": 21, "intermediate_size": 32}
        | {"num_local_experts": 6, "num_experts_per_tok": 2}
        | {"rope_parameters": STRETCHED | {"rope_type": "yarn", "truncate": False}},
    ),
    "granite": (
        "granite",
        GROUPED
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
        | {"logits_scaling": 2.5, "rms_norm_eps": 0.01, "attention_bias": True, "mlp_bias": True},
    ),
    "minimax-m2": (
        "minimax_m2",
        GROUPED
        | {"head_dim": 24, "partial_rotary_factor": 0.5}
        | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 32},
    ),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3-wrapped": (
        "mistral3",
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}, "vision_config": VISION}
        | UNTIED,
    ),
    "mixtral": ("mixtral", GROUPED | {"intermediate_size": 32, "sliding_window": 19}),
    "olmo2": ("olmo2", GROUPED),
    "olmo3": (
        "olmo3",
        GROUPED
        | {"num_hidden_layers": 4, "sliding_window": 21}
        | {"rope_scaling": STRETCHED | {"rope_type": "yarn", "rope_theta": 500_000.0}},
    ),
    "phi3": ("phi3", UNPADDED | {"sliding_window": 19}),
    "phi4-longrope": (
        "phi3",
        UNPADDED
        | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}
        | {"sliding_window": 1024, "tie_word_embeddings": True},
    ),
    "smollm3": (
        "smollm3",
        UNPADDED | {"num_hidden_layers": 4, "use_sliding_window": True, "sliding_window": 21},
    ),
    "qwen2-moe": (
        "qwen2_moe",
        GROUPED
        | {"num_experts": 6, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40}
        | {"use_sliding_window": True, "sliding_window": 21},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        GROUPED
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
        | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "llama": ("llama", GROUPED),
    "llama-biased-tied": (
        "llama",
        GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-linear": (
        "llama",
        GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 900.0}},
    ),
    "llama3": (
        "llama",
        GROUPED
        | {
            "rope_parameters": STRETCHED
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "mistral": ("mistral", GROUPED | {"sliding_window": 19}),
    "ministral": (
        "ministral",
        GROUPED
        | {"head_dim": 16, "sliding_window": 19, "num_hidden_layers": 3}
        | {"layer_types": ["full_attention", "full_attention", "sliding_attention"]},
    ),
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen2-half-sliding": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 24}),
    "qwen3.5": ("qwen3_5_text", ALTERNATING),
    "qwen3.5-moe-wrapped": (
        "qwen3_5_moe",
        {"text_config": HYBRID | HYBRID_EXPERTS, "vision_config": QWEN_VISION},
    ),
    "qwen3-next": ("qwen3_next", ALTERNATING | HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "neox": ("gpt_neox", SIZES),
    "neox-sequential": (
        "gpt_neox",
        SIZES | {"use_parallel_residual": False, "attention_bias": False},
    ),
    "gpt2": ("gpt2", SIZES | {"scale_attn_by_inverse_layer_idx": True}),
}


def save_tiny(name, folder, **save_options):
    model_type, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _auto_class(model_type).from_config(config)
        for parameter_name, parameter in model.named_parameters():
            # Norms start at 1 and biases at 0, where a mistake with either would not show.
            is_gain = parameter.ndim == 1 and parameter_name.endswith(("weight", "scale"))
            adds_one = model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
            is_gain &= not adds_one or "linear_attn" in parameter_name
            torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
            if parameter_name.endswith("A_log"):  # from heads that forget at once to lasting ones
                parameter.data += torch.linspace(1, -6, len(parameter))
            if model_type.startswith("gemma4") and parameter_name.endswith("k_norm.weight"):
                parameter.data /= (
                    3  # its scores have no scale, and would magnify rounding past 1e-4
                )
            if model_type == "gpt_oss" and parameter_name.endswith(("sinks", "gate_up_proj_bias")):
                parameter.data *= 20  # so that sinks take a large share, and the clamps bite
        for buffer_name, buffer in model.named_buffers():
            if buffer_name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
            if buffer_name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 1.2)
    model.save_pretrained(folder, **save_options)
    save_byte_tokenizer(folder)
    (Path(folder) / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def save_byte_tokenizer(folder):
    bytes_as_text = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {char: index for index, char in enumerate(bytes_as_text)}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.save(str(Path(folder) / "tokenizer.json"))


def copy_real(name, folder):
    for filename in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        shutil.copyfile(hf_hub_download(name, filename), folder / filename)
    (folder / "model.safetensors").symlink_to(hf_hub_download(name, "model.safetensors"))
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    kept = {name: value for name, value in content.items() if name not in remove}
    path.write_text(json.dumps(kept | changes))


def oracle(folder):
    options = {"dtype": torch.float32}
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    if model_type.startswith(("gemma2", "gemma4", "gpt_oss")):
        options["attn_implementation"] = "eager"  # the others drop the soft cap and the sinks
    return _auto_class(model_type).from_pretrained(folder, **options).eval()


def _auto_class(model_type):
    if model_type in ("mistral3", "qwen3_5", "qwen3_5_moe"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def oracle_logits(reference, prompt, output):
    with torch.no_grad():
        tokens = torch.tensor([prompt + output[:-1]], device=reference.device)
        return reference(tokens).logits[0, len(prompt) - 1 :].float().cpu()
