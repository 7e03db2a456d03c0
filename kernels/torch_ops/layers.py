"""The operations of a decoder layer, apart from attention."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import four_bit, fp8
from ..layout import Activation, ClampedSwiglu, Linear, Norm

USUAL_TOKENS = 32  # a hint for oneDNN; any number of tokens works
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def add_norm(
    residual: Tensor, parts: Tensor | None, norm: Norm, update_norm: Norm | None = None
) -> Tensor:
    if parts is not None and len(parts):
        update = parts[0] if len(parts) == 1 else parts.sum(0)
        residual += normalized(update, update_norm) if update_norm else update
    return normalized(residual, norm)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        (gate, up), limit = x.chunk(2, -1), activation.limit
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * (1.702 * gate).sigmoid()
    if not gated:
        return ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[activation](gate).mul_(up)


def prepare_linear(layer: Linear) -> Linear:
    """On the CPU, oneDNN's blocked layout halves the time of a product with few tokens."""
    weight = layer.weight
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 2
    if is_plain and torch.backends.mkldnn.is_available():
        return Linear(torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_TOKENS), layer.bias)
    return layer


def linear(x: Tensor, layer: Linear) -> Tensor:
    if layer.weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
    if layer.fp8_inputs:
        inputs = fp8.rounded_inputs(x, fp8.input_group(layer))
        bias = None if layer.bias is None else layer.bias.float()
        return F.linear(inputs, fp8.widened(layer, torch.float32).weight, bias).to(x.dtype)
    if layer.packing:
        layer = four_bit.widened(layer, x.shape[1], x.dtype)
    return F.linear(x, fp8.widened(layer, x.dtype).weight, layer.bias)


def linear_in_parts(x: Tensor, layer: Linear, onto: Tensor | None = None) -> Tensor:
    product = linear(x, layer)
    return product[None] if onto is None else onto.add_(product)[None][:0]


def activated_linear(
    x: Tensor, layer: Linear, activation: Activation, gated: bool, reader: Linear | None = None
) -> Tensor:
    return activate(linear(x, layer), activation, gated)


def normalized(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        wide = x.to(norm.weight.dtype)
        return F.rms_norm(wide, norm.weight.shape, norm.weight, norm.eps).to(x.dtype)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
