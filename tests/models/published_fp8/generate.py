"""Writes the checkpoints beside it: one tiny random model, quantised by each format's makers.

Each folder also gets `unpacked.json`, with a digest of every FP8 matrix as its makers unpack it.
It was run with transformers 5.17, compressed-tensors 0.21 and nvidia-modelopt 0.49:

    PYTHONPATH=tests python tests/models/published_fp8/generate.py
"""

import copy
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import modelopt.torch.quantization as modelopt
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.digests import digest

HERE = Path(__file__).parent
SIZES = {
    "vocab_size": 16,
    "hidden_size": 16,
    "head_dim": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "intermediate_size": 24,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FP8 = {"type": "float", "num_bits": 8}
BLOCK = [8, 8]


def random_model(model_type, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | options)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.3)
    return model.eval()


def mixture():
    return random_model("qwen2_moe", **EXPERTS, shared_expert_intermediate_size=24)


def stored(folder):
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def quantized_names(tensors):
    return [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]


def by_transformers(folder):
    """Ministral 3's layout, in which a scale has no dimensions."""
    model = random_model("mistral")
    settings = transformers.FineGrainedFP8Config("static", None, modules_to_not_convert=["lm_head"])
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    quantizer, tensors, unpacked = SimpleNamespace(quantization_config=settings), {}, {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight
        if name.endswith("_proj.weight"):
            codes, scale = Fp8Quantize(quantizer).convert({name: weight}).values()
            tensors |= {name: codes, f"{name}_scale_inv": scale.bfloat16().reshape(())}
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
            unpack = Fp8Dequantize(quantizer)._dequantize_one
            unpacked[name] = unpack(codes, tensors[f"{name}_scale_inv"], torch.float32)
    store(folder, tensors)
    return unpacked


def as_modules(tensors):
    """A module for each matrix, since the library quantises experts only as `Linear`s."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        module = root
        for depth, step in enumerate(path, 1):
            if not hasattr(module, step):
                is_linear = depth == len(path) and step.endswith(("_proj", "lm_head"))
                shape = tensors[".".join([*path, "weight"])].shape[::-1]
                new = torch.nn.Linear(*shape, bias=False) if is_linear else torch.nn.Module()
                module.add_module(step, new)
            module = getattr(module, step)
        module.register_parameter(leaf, torch.nn.Parameter(tensor, requires_grad=False))
    return root


def calibrate(module):
    weight, arguments = module.weight, module.quantization_scheme.weights
    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scales, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.5)


def by_compressed_tensors(folder):
    """All three strategies, of which two meet in the fused query, key and value."""
    mixture().save_pretrained(folder)
    model = as_modules(stored(folder))
    groups = {
        "tensor": {
            "targets": [r"re:.*(q_proj|experts\.\d+\.(gate|up)_proj)$"],
            "weights": FP8 | {"strategy": "tensor"},
            "input_activations": FP8 | {"strategy": "tensor"},
        },
        "channel": {
            "targets": [r"re:.*([kv]_proj|experts\.\d+\.down_proj)$", "lm_head"],
            "weights": FP8 | {"strategy": "channel"},
            "input_activations": FP8 | {"strategy": "token", "dynamic": True},
        },
        "block": {
            "targets": [r"re:.*shared_expert\..*_proj$"],
            "weights": FP8 | {"strategy": "block", "block_structure": BLOCK},
        },
    }
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=["re:.*o_proj"])
    )
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    store(folder, model.state_dict())
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name] for name in quantized_names(stored(folder))}


def by_modelopt(folder, model, recipe):
    tokens = torch.arange(SIZES["vocab_size"])[None]
    modelopt.quantize(model, copy.deepcopy(recipe), lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, unpacked = stored(folder), {}
    for name in quantized_names(tensors):
        codes, scales = tensors[name], tensors[f"{name}_scale"].reshape(-1, 1)
        packed = FP8QTensor(codes.shape, torch.float32, codes)
        unpacked[name] = packed.dequantize(torch.float32, scale=scales)
    return unpacked


MAKERS = {
    "fp8-tensor": by_transformers,
    "compressed-tensors": by_compressed_tensors,
    "modelopt-tensor": lambda folder: by_modelopt(folder, mixture(), modelopt.FP8_DEFAULT_CFG),
    "modelopt-channel": lambda folder: by_modelopt(
        folder, random_model("llama"), modelopt.FP8_PER_CHANNEL_PER_TOKEN_CFG
    ),
}

if __name__ == "__main__":
    for kind, make in MAKERS.items():
        folder = HERE / kind
        shutil.rmtree(folder, ignore_errors=True)
        digests = {name: digest(weight) for name, weight in make(folder).items()}
        (folder / "unpacked.json").write_text(json.dumps(digests, indent=2) + "\n")
        (folder / "generation_config.json").unlink(missing_ok=True)
