"""The least time that dense generation could take on this device."""

from collections.abc import Sequence

import torch

from ...models.decoder import Decoder
from .report import Ceilings
from .timing import seconds_per_call


def measure_ceilings(device: torch.device) -> Ceilings:
    is_gpu = device.type == "cuda"
    dtype, side = (torch.bfloat16, 8192) if is_gpu else (torch.float32, 1024)
    source, copy = torch.randn(2, 1 << (29 if is_gpu else 26), device=device, dtype=dtype)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    # A kernel, not copy_: a graph would hand that to the slower copy engines.
    copy_s = seconds_per_call([lambda: torch.neg(source, out=copy)], device)
    product_s = seconds_per_call([lambda: left @ right.T], device)
    return Ceilings(2 * source.nbytes / copy_s, 2 * side**3 / product_s)


def _layer_weights(decoder: Decoder) -> int:
    return decoder.config.layers * decoder.layer_bytes // decoder.dtype.itemsize


def _keys_seen(decoder: Decoder, tokens: int) -> int:
    """By the first `tokens` queries of a sequence, summed over the layers."""
    reaches = (min(tokens, window or tokens) for window in decoder.config.windows)
    return sum(reach * (reach + 1) // 2 + (tokens - reach) * reach for reach in reaches)


def prefill_floor_s(decoder: Decoder, prompts: Sequence[int], ceilings: Ceilings) -> float:
    """Matrix work at the matrix rate."""
    config = decoder.config
    attention = 4 * config.heads * config.head_dim * sum(_keys_seen(decoder, n) for n in prompts)
    return (2 * _layer_weights(decoder) * sum(prompts) + attention) / ceilings.flops_per_s


def decode_floor_s(
    decoder: Decoder, rows: list[tuple[int, int]], steps: int, ceilings: Ceilings
) -> float:
    """Cache and weight bytes at the copy rate, for rows of (prompt tokens, decode steps)."""
    keys = sum(_keys_seen(decoder, n + more) - _keys_seen(decoder, n) for n, more in rows)
    cache = keys * sum(plane.heads * plane.width for plane in decoder.config.planes)
    return (cache * decoder.dtype.itemsize + decoder.weight_bytes * steps) / ceilings.bytes_per_s
