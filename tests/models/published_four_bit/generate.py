"""Writes the checkpoints beside it: tiny random models, packed by each format's makers.

Each folder also gets `unpacked.json`, with the shape of every quantised matrix and a digest of it
as its makers unpack it. It was run with transformers 5.17, compressed-tensors 0.21,
nvidia-modelopt 0.49, gptqmodel 7.7 and autoawq 0.2.9:

    PYTHONPATH=tests:tests/models python tests/models/published_four_bit/generate.py
"""

import copy
import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import modelopt.torch.quantization as modelopt
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import MXFP4A16, NVFP4
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.quantization.quantizer import Quantizer
from gptqmodel.utils import model as gptq_versions
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from published_fp8.generate import EXPERTS, as_modules, random_model, store, stored

from support.checkpoints import edit_json
from support.digests import digest

HERE = Path(__file__).parent
SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "vocab_size": 32}


def dense():
    return random_model("qwen2", **SIZES)


def mixture():
    widths = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return random_model("qwen2_moe", **SIZES | EXPERTS | widths)


def pack_each(folder, model, pack, settings):
    """pack: from a module's name and a `Linear`, its new tensors and their values, or None"""
    model.save_pretrained(folder)
    tensors, unpacked = stored(folder), {}
    for name, module in as_modules(tensors).named_modules():
        if isinstance(module, torch.nn.Linear) and (packed := pack(name, module)):
            del tensors[f"{name}.weight"]
            own, unpacked[name] = packed
            tensors |= {
                f"{name}.{leaf}": x.contiguous() for leaf, x in own.items() if leaf != "bias"
            }
    store(folder, tensors)
    edit_json(folder / "config.json", quantization_config=settings)
    return unpacked


def by_autoawq(folder):
    # Its package imports every model that it knows, which needs an older transformers.
    package = ModuleType("awq")
    package.__path__ = find_spec("awq").submodule_search_locations
    sys.modules["awq"] = package
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def pack(name, linear):
        if name == "lm_head":
            return None
        options = SimpleNamespace(group_size=32, w_bit=4, zero_point=True)
        linear.weight.data, *found = AwqQuantizer.pseudo_quantize_tensor(options, linear.weight)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, False, *(x.T.contiguous() for x in found))
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32)
        return packed.state_dict(), values.T

    settings = {"bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return pack_each(folder, dense(), pack, {"quant_method": "awq"} | settings)


def by_gptqmodel(folder, model, **options):
    """Weights are rounded to nearest. With `desc_act`, a random order stands for the Hessian's."""
    config = QuantizeConfig(bits=4, **options)
    is_first_version = config.format == "gptq"

    def pack(name, linear):
        if config.dynamic_get(name) is False or (name == "lm_head" and not config.lm_head):
            return None
        size, (outputs, inputs) = (
            config.dynamic_get(name, "group_size", config.group_size),
            linear.weight.shape,
        )
        groups = torch.arange(inputs, dtype=torch.int32) // (size if size > 0 else inputs)
        if config.desc_act:  # modules with the same input have the same order
            seed = name.replace("up_", "gate_").replace("k_", "q_").replace("v_", "q_")
            generator = torch.Generator().manual_seed(sum(seed.encode()))
            groups = groups[torch.randperm(inputs, generator=generator)]
        scales, zeros = [], []
        for group in groups.unique():
            quantizer = Quantizer(config, name=name)
            quantizer.configure(perchannel=True)
            quantizer.find_params(linear.weight[:, groups == group], weight=True)
            linear.weight[:, groups == group] = quantizer.quantize(
                linear.weight[:, groups == group]
            )
            scales.append(quantizer.scale)
            zeros.append(quantizer.zero)
        packed = TorchLinear(
            4, size, config.sym, config.desc_act, inputs, outputs, linear.bias is not None
        )
        packed.pack_original(linear, torch.cat(scales, 1), torch.cat(zeros, 1), groups)
        if is_first_version:
            gptq_versions.convert_gptq_v2_to_v1_format_module(packed, config)
        tensors = {leaf: x.clone() for leaf, x in packed.state_dict().items()}
        if is_first_version:
            gptq_versions.convert_gptq_v1_to_v2_format_module(packed, 4, torch.int32)
        packed.post_init()
        packed.scales = packed.scales.float()
        return tensors, packed.dequantize_weight().T

    settings = {name: value for name, value in config.to_dict().items() if name != "meta"}
    return pack_each(folder, model, pack, settings)


def calibrate(module):
    weight, arguments = module.weight, module.quantization_scheme.weights
    whole = None
    if hasattr(module, "weight_global_scale"):
        whole = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(whole)
        module.input_global_scale.data.fill_(0.5)
    groups = weight.unflatten(1, (module.weight_scale.shape[1], -1))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), arguments, whole)
    module.weight_scale.data.copy_(scales)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zeros)


def by_compressed_tensors(folder):
    """Each of its 4-bit formats, beside FP8. The query has narrower groups than the key."""
    mixture().save_pretrained(folder)
    model, int4 = as_modules(stored(folder)), {"type": "int", "num_bits": 4}
    schemes = {
        "q_proj": {"weights": int4 | {"group_size": 16, "symmetric": False}},
        "k_proj": {"weights": int4 | {"group_size": 32, "actorder": "weight"}},
        "(v_proj|lm_head)": {"weights": int4 | {"strategy": "channel", "symmetric": False}},
        "o_proj": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}},
        r"experts\.\d+\..*_proj": NVFP4,
        r"shared_expert\..*_proj": MXFP4A16,
    }
    groups = {
        f"group_{n}": {"targets": [f"re:.*{names}$"], **scheme}
        for n, (names, scheme) in enumerate(schemes.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    quantized = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in quantized.values():
        calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    store(folder, {name: x.contiguous() for name, x in model.state_dict().items()})
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: module.weight for name, module in quantized.items()}


def by_modelopt(folder):
    model, tokens = mixture(), torch.arange(SIZES["vocab_size"])[None]
    recipe = copy.deepcopy(modelopt.NVFP4_DEFAULT_CFG)
    fp8 = {"num_bits": (4, 3), "axis": None}
    recipe["quant_cfg"].append({"quantizer_name": "*o_proj*put_quantizer", "enable": False})
    recipe["quant_cfg"] += [
        {"quantizer_name": f"*o_proj.{part}_quantizer", "cfg": fp8} for part in ("weight", "input")
    ]
    modelopt.quantize(model, recipe, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    tensors, unpacked = stored(folder), {}
    for name, codes in tensors.items():
        module, scales = name.removesuffix(".weight"), tensors.get(f"{name}_scale")
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(
                torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes
            )
            unpacked[module] = packed.dequantize(
                scale=scales, double_scale=tensors[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        elif scales is not None:
            packed = FP8QTensor(codes.shape, torch.float32, codes)
            unpacked[module] = packed.dequantize(torch.float32, scale=scales)
    return unpacked


MAKERS = {
    "awq": by_autoawq,
    "gptq": lambda folder: by_gptqmodel(
        folder,
        dense(),
        group_size=32,
        desc_act=False,
        lm_head=True,
        dynamic={r"+:.*(k|down)_proj": {"group_size": -1}, r"-:.*o_proj": {}},
    ),
    "gptq-act-order": lambda folder: by_gptqmodel(
        folder, mixture(), group_size=16, desc_act=True, sym=False, format="gptq_v2"
    ),
    "compressed-tensors": by_compressed_tensors,
    "modelopt": by_modelopt,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for kind in sys.argv[1:] or MAKERS:
        folder = HERE / kind
        shutil.rmtree(folder, ignore_errors=True)
        # Adding zero makes a negative zero positive.
        described = {
            module: [*weight.shape, str(weight.dtype).removeprefix("torch."), digest(weight + 0)]
            for module, weight in MAKERS[kind](folder).items()
        }
        lines = ",\n".join(f'  "{module}": {json.dumps(own)}' for module, own in described.items())
        (folder / "unpacked.json").write_text(f"{{\n{lines}\n}}\n")
        (folder / "generation_config.json").unlink(missing_ok=True)
