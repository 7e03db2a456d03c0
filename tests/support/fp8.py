"""FP8 by PyTorch's own casts, apart from the product's code."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from sparsegen.kernels.layout import Linear, PagedKV

from .checkpoints import edit_json

KEPT_PLAIN = ("embed_tokens", "lm_head", "mlp.gate.weight", "weights_proj")


def values_of(codes):
    return codes.view(torch.float8_e4m3fn).float()


def layered(scales):
    return None if scales is None else scales[None]


def block_quantized(weight, rows, columns, powers_of_two=False):
    """Codes, a scale for each block, and the weights that they stand for."""
    bands = weight.float().abs().split(rows)
    scales = torch.stack([torch.stack([b.max() for b in band.split(columns, 1)]) for band in bands])
    scales = (scales / 448).log2().ceil().exp2() if powers_of_two else scales / 448
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def fp8_layer(weight, group, bias=None, largest=440):
    """A layer or stack with a scale for each output and `group` inputs, and its plain weights."""
    groups = torch.nn.functional.pad(weight.float(), (0, -weight.shape[-1] % group))
    # Scales that bfloat16 holds, so that only the products' own rounding is left.
    scales = (groups.unflatten(-1, (-1, group)).abs().amax(-1) / largest).bfloat16().float()
    spread = scales.repeat_interleave(group, -1)[..., : weight.shape[-1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return Linear(codes.view(torch.uint8), bias, scales, group), codes.float() * spread


def save_block_scaled(source, folder, block, kept_plain=(), byte_scales=False):
    """The folders of an FP8 copy of a checkpoint, and of the plain one that equals it."""
    quantized, plain = (shutil.copytree(source, folder / name) for name in ("fp8", "plain"))
    stored, meant = load_file(source / "model.safetensors"), {}
    for name, weight in list(stored.items()):
        meant[name] = weight
        if weight.ndim == 2 and not any(part in name for part in (*KEPT_PLAIN, *kept_plain)):
            stored[name], scales, meant[name] = block_quantized(weight, *block, byte_scales)
            stored[f"{name}_scale_inv"] = (scales.log2() + 127).byte() if byte_scales else scales
    for tensors, place in ((stored, quantized), (meant, plain)):
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, place / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(quantized / "config.json", quantization_config=settings)
    return quantized, plain


def quantized_rows(rows):
    """Codes, scales [..., 1], and the float32 values that they stand for."""
    scales = (rows.float().abs().amax(-1, keepdim=True) / 448).clamp(min=2**-14)
    codes = (rows.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales, codes.float() * scales


def with_fp8_cache(case):
    """The case with its cache in FP8. Unused slots keep NaN for both code and scale."""
    k, k_scales, _ = quantized_rows(case.kv.k)
    case.keys = [quantized_rows(keys)[2] for keys in case.keys]
    if case.kv.shares_rows:
        width = case.kv.v.shape[3]
        v, v_scales, case.values = k[..., :width], k_scales, [x[..., :width] for x in case.keys]
    else:
        v, v_scales, _ = quantized_rows(case.kv.v)
        case.values = [quantized_rows(values)[2] for values in case.values]
    case.kv = PagedKV(k, v, case.kv.table, k_scales, v_scales)
    return case
