"""The least time that dense generation could take on this device."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...models.costs import (
    attention_channels,
    state_bytes,
    state_products,
    step_bytes,
    token_weights,
)
from ...models.decoder import Decoder
from ...models.spec import MixerSpec
from ..config.settings import W8A8
from ..engine.precision import has_fp8_units
from .report import Ceilings
from .sharing import Row
from .timing import seconds_per_call


def measure_ceilings(device: torch.device) -> Ceilings:
    is_gpu = device.type == "cuda"
    dtype, side = (torch.bfloat16, 8192) if is_gpu else (torch.float32, 1024)
    source, copy = torch.randn(2, 1 << (29 if is_gpu else 26), device=device, dtype=dtype)
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    # A kernel, not copy_: a graph would hand that to the slower copy engines.
    copy_s = seconds_per_call([lambda: torch.neg(source, out=copy)], device)
    product_s = seconds_per_call([lambda: left @ right.T], device)
    fp8_rate = 2 * side**3 / _fp8_product_s(left, right) if has_fp8_units(device) else None
    return Ceilings(2 * source.nbytes / copy_s, 2 * side**3 / product_s, fp8_rate)


def _fp8_product_s(left: Tensor, right: Tensor) -> float:
    left, right = (x.to(torch.float8_e4m3fn) for x in (left, right))
    one = torch.ones((), device=left.device)
    multiply = torch._scaled_mm  # pyright: ignore[reportPrivateImportUsage]
    product = partial(multiply, left, right.T, one, one, out_dtype=torch.bfloat16)
    return seconds_per_call([product], left.device)


def _keys_seen(tokens: int, reach: int | None) -> int:
    """By the first `tokens` queries of a sequence, of which each sees at most `reach`."""
    reach = min(tokens, reach or tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach


def _keys_attended(mixer: MixerSpec, tokens: int) -> int:
    return _keys_seen(tokens, mixer.top_tokens or mixer.window)


def _keys_scored(mixer: MixerSpec, tokens: int) -> int:
    """By its indexer, which is idle until there are more keys than it picks."""
    return _keys_seen(tokens, None) - _keys_seen(min(tokens, mixer.top_tokens or tokens), None)


def _own_keys_attended(mixer: MixerSpec, row: Row) -> int:
    """In all its steps. An indexer may pick every shared key, and a window sees the latest."""
    reach = mixer.top_tokens - row.shared if mixer.top_tokens else mixer.window
    if reach is not None and reach <= 0:
        return 0
    own = row.prompt - row.shared
    return _keys_seen(own + row.steps, reach) - _keys_seen(own, reach)


def _own_keys_scored(mixer: MixerSpec, row: Row) -> int:
    end = row.prompt + row.steps
    scoring_steps = max(0, end - max(row.prompt, mixer.top_tokens or end))
    return _keys_scored(mixer, end) - _keys_scored(mixer, row.prompt) - scoring_steps * row.shared


def _attention_products(mixers: list[MixerSpec], spans: Sequence[tuple[int, int]]) -> int:
    """Multiply-adds of the queries from each span's start to its end, in these layers."""
    products = 0
    for mixer, layers in Counter(mixers).items():
        attended = sum(_keys_attended(mixer, b) - _keys_attended(mixer, a) for a, b in spans)
        products += layers * attention_channels(mixer) * attended
        if indexer := mixer.indexer:
            scored = sum(_keys_scored(mixer, b) - _keys_scored(mixer, a) for a, b in spans)
            products += layers * indexer.heads * indexer.dim * scored
    return products


def prefill_floor_s(decoder: Decoder, rows: Sequence[Row], ceilings: Ceilings) -> float:
    """Matrix work at the matrix rate. A shared prefix is computed once."""
    layers = decoder.config.caching_layers  # the others need only a prompt's last token
    tokens = sum(row.prompt - row.shared for row in rows)
    spans = [(row.shared, row.prompt) for row in rows]
    products = tokens * state_products(decoder)
    products += _attention_products(decoder.config.mixers[:layers], spans)
    fp8_rate = ceilings.fp8_flops_per_s if decoder.format.name == W8A8 else None
    weights_s = 2 * tokens * token_weights(decoder, layers) / (fp8_rate or ceilings.flops_per_s)
    return weights_s + 2 * products / ceilings.flops_per_s


def decode_floor_s(
    decoder: Decoder,
    rows: Sequence[Row],
    steps: int,
    ceilings: Ceilings,
    kv_cache_dtype: str = "auto",
) -> float:
    """Weight, state and cache bytes at the copy rate.

    A step reads a shared prefix once, but every row multiplies by it. The two overlap, so attention
    takes the longer of its reading and its arithmetic.
    """
    weight_bytes = steps * step_bytes(decoder, sum(row.steps for row in rows) / max(steps, 1))
    cache_bytes = 0
    for mixer, layers in Counter(decoder.config.mixers).items():
        for tensor in mixer.cache.stored_as(kv_cache_dtype).tensors:
            read = _own_keys_scored if tensor.name.startswith("index") else _own_keys_attended
            keys = sum(read(mixer, row) for row in rows)
            cache_bytes += layers * keys * tensor.token_bytes(decoder.dtype)
    spans = [(row.prompt, row.prompt + row.steps) for row in rows]
    products = _attention_products(decoder.config.mixers, spans)
    attention_s = max(cache_bytes / ceilings.bytes_per_s, 2 * products / ceilings.flops_per_s)
    states = 2 * state_bytes(decoder) * sum(row.steps for row in rows)
    return (weight_bytes + states) / ceilings.bytes_per_s + attention_s
