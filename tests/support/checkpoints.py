"""Tiny random checkpoints saved by transformers, and copies of real ones."""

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
CONFIGS = {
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
    "qwen2-yarn": ("qwen2", GROUPED | {"rope_parameters": STRETCHED | {"rope_type": "yarn"}}),
    "qwen2-half-sliding": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 24}),
    "neox": ("gpt_neox", SIZES),
    "neox-sequential": (
        "gpt_neox",
        SIZES | {"use_parallel_residual": False, "attention_bias": False},
    ),
    "gpt2": ("gpt2", SIZES | {"scale_attn_by_inverse_layer_idx": True}),
}


def save_tiny(name, folder, **save_options):
    model_type, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter_name, parameter in model.named_parameters():
            # Norms start at 1 and biases at 0, where a mistake with either would not show.
            is_gain = parameter.ndim == 1 and parameter_name.endswith("weight")
            torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.2)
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
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
