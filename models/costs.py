"""What a pass through a decoder reads, multiplies and holds."""

import math

from ..kernels.layout import Linear
from .decoder import Decoder


def _bytes(layer: Linear) -> int:
    scales = 0 if layer.scales is None else layer.scales.nbytes
    return layer.weight.numel() * layer.weight.element_size() + scales


def _weights(layer: Linear) -> int:
    """An FP8 weight is a byte, however a back end has packed them."""
    return layer.weight.numel() * (1 if layer.scales is None else layer.weight.element_size())


def _expert_share(decoder: Decoder, tokens: float) -> float:
    """Of a layer's experts, those that some token goes to, if all are equally likely."""
    experts = decoder.config.experts
    return 1 - (1 - experts.routing.chosen / experts.count) ** tokens if experts else 0.0


def layer_bytes(decoder: Decoder, tokens: float = math.inf) -> float:
    """Of all the layers' matrices that a step of this many tokens reads."""
    routed = sum(map(_bytes, decoder.stacks)) * _expert_share(decoder, tokens)
    return sum(map(_bytes, decoder.products)) + routed


def step_bytes(decoder: Decoder, tokens: float = math.inf) -> float:
    """Those and the output head."""
    return layer_bytes(decoder, tokens) + _bytes(decoder.head)


def token_weights(decoder: Decoder) -> float:
    """The weights that one token is multiplied by, in all layers."""
    routed = sum(map(_weights, decoder.stacks)) * _expert_share(decoder, 1)
    return sum(map(_weights, decoder.products)) + routed


def activation_bytes(decoder: Decoder) -> int:
    """A bound on what one token holds at once during a pass."""
    config = decoder.config
    widths = 3 * config.mlp + 6 * config.hidden + 4 * config.heads * config.head_dim
    if experts := config.experts:  # a layer's parts are held while the next one makes its own
        widths += experts.routing.chosen * (experts.width + 2 * config.hidden)
    if indexer := config.indexer:
        widths += 2 * indexer.heads * indexer.dim + 4 * indexer.tokens
    return widths * decoder.dtype.itemsize


def widening_bytes(decoder: Decoder) -> int:
    """Of the largest FP8 matrix, once a long prefill has widened it."""
    quantized = (_weights(layer) for layer in decoder.products if layer.scales is not None)
    return max(quantized, default=0) * decoder.dtype.itemsize
