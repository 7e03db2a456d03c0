"""FP8 weights and caches as docs/fp8.md describes them, apart from the product's code."""

import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from sparsegen.kernels.layout import Linear, PagedKV

from .checkpoints import edit_json, oracle
from .e4m3 import LARGEST, codes_of, values_of

KEPT_PLAIN = ("embed_tokens", "lm_head", "mlp.gate.weight", "weights_proj")


def layered(scales):
    return None if scales is None else scales[None]


def block_quantized(weight, rows, columns, powers_of_two=False):
    """Codes, a scale for each block, and the weights that they stand for."""
    bands = weight.float().abs().split(rows)
    scales = torch.stack([torch.stack([b.max() for b in band.split(columns, 1)]) for band in bands])
    scales = (scales / LARGEST).log2().ceil().exp2() if powers_of_two else scales / LARGEST
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: weight.shape[0], : weight.shape[1]]
    codes = codes_of(weight / spread)
    return codes.view(torch.float8_e4m3fn), scales, values_of(codes) * spread


def fp8_layer(weight, group, bias=None, largest=440):
    """A layer or stack with a scale for each output and `group` inputs, and its plain weights."""
    groups = torch.nn.functional.pad(weight.float(), (0, -weight.shape[-1] % group))
    # Scales that bfloat16 holds, so that only the products' own rounding is left.
    scales = (groups.unflatten(-1, (-1, group)).abs().amax(-1) / largest).bfloat16().float()
    spread = scales.repeat_interleave(group, -1)[..., : weight.shape[-1]]
    codes = codes_of(weight / spread)
    return Linear(codes, bias, scales, group), values_of(codes) * spread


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


def rounded_inputs(x, group=None):
    """float32, as a product with FP8 activations sees x [..., in]. No group means a whole row."""

    def rounded(run):
        scales = run.abs().amax(-1, keepdim=True).clamp(min=1e-20) * (1 / LARGEST)
        return values_of(codes_of(run * (1 / scales))) * scales

    return torch.cat([rounded(run) for run in x.float().split(group or x.shape[-1], -1)], -1)


def quantized_rows(rows):
    """Codes, scales [..., 1], and the float32 values that they stand for."""
    scales = (rows.float().abs().amax(-1, keepdim=True) / LARGEST).clamp(min=2**-14)
    codes = codes_of(rows.float() / scales)
    return codes, scales, values_of(codes) * scales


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


def rounded_rows(rows):
    return quantized_rows(rows)[2]


class _RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *more, **options):
        if not self.holds_latents:
            keys, values = rounded_rows(keys), rounded_rows(values)
        return super().update(keys, values, *more, **options)

    def update_indexer(self, keys, *more, **options):
        return super().update_indexer(rounded_rows(keys), *more, **options)


def fp8_cache_oracle(folder):
    """transformers' model, with all that it would cache rounded to FP8 for each token and head."""

    def rounding(expand):
        def expand_rounded(latent, rope):  # they are one row, with one scale
            row = rounded_rows(torch.cat([latent, rope], -1))
            return expand(*row.split([latent.shape[-1], rope.shape[-1]], -1))

        return expand_rounded

    def give_cache(model, arguments, options):
        cache = _RoundingCache(config=model.config)
        cache.holds_latents = bool(latent_layers)
        return arguments, options | {"past_key_values": cache}

    model = oracle(folder)
    latent_layers = [module for module in model.modules() if hasattr(module, "expand_kv")]
    for layer in latent_layers:
        layer.expand_kv = rounding(layer.expand_kv)
    model.register_forward_pre_hook(give_cache, with_kwargs=True)
    return model
