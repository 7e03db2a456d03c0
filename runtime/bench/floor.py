"""The least time that dense generation could take on this device."""

from collections import Counter
from collections.abc import Sequence

import torch

from ...models.costs import attention_channels, step_bytes, token_weights
from ...models.decoder import Decoder
from ...models.spec import MixerSpec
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


def _keys_seen(tokens: int, reach: int | None) -> int:
    """By the first `tokens` queries of a sequence, of which each sees at most `reach`."""
    reach = min(tokens, reach or tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach


def _keys_attended(mixer: MixerSpec, tokens: int) -> int:
    return _keys_seen(tokens, mixer.top_tokens or mixer.window)


def _keys_scored(mixer: MixerSpec, tokens: int) -> int:
    """By its indexer, which is idle until there are more keys than it picks."""
    return _keys_seen(tokens, None) - _keys_seen(min(tokens, mixer.top_tokens or tokens), None)


def prefill_floor_s(decoder: Decoder, prompts: Sequence[int], ceilings: Ceilings) -> float:
    """Matrix work at the matrix rate."""
    products = token_weights(decoder) * sum(prompts)
    for mixer, layers in Counter(decoder.config.mixers).items():
        attended = sum(_keys_attended(mixer, n) for n in prompts)
        products += layers * attention_channels(mixer) * attended
        if indexer := mixer.indexer:
            scored = sum(_keys_scored(mixer, n) for n in prompts)
            products += layers * indexer.heads * indexer.dim * scored
    return 2 * products / ceilings.flops_per_s


def decode_floor_s(
    decoder: Decoder,
    rows: list[tuple[int, int]],
    steps: int,
    ceilings: Ceilings,
    kv_cache_dtype: str = "auto",
) -> float:
    """Cache and weight bytes at the copy rate, for rows of (prompt tokens, decode steps)."""
    total = steps * step_bytes(decoder, sum(more for _, more in rows) / max(steps, 1))
    for mixer, layers in Counter(decoder.config.mixers).items():
        for tensor in mixer.cache.stored_as(kv_cache_dtype).tensors:
            read = _keys_scored if tensor.name.startswith("index") else _keys_attended
            keys = sum(read(mixer, n + more) - read(mixer, n) for n, more in rows)
            total += layers * keys * tensor.token_bytes(decoder.dtype)
    return total / ceilings.bytes_per_s
