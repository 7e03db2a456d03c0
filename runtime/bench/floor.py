"""The least time that dense generation could take on this device."""

from collections.abc import Sequence

import torch

from ...models.batch import CacheTensor
from ...models.costs import step_bytes, token_weights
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


def _keys_seen(tokens: int, reach: int | None) -> int:
    """By the first `tokens` queries of a sequence, of which each sees at most `reach`."""
    reach = min(tokens, reach or tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach


def _keys_attended(decoder: Decoder, tokens: int) -> int:
    """Summed over the layers."""
    config = decoder.config
    reaches = [config.indexer.tokens] * config.layers if config.indexer else config.windows
    return sum(_keys_seen(tokens, reach) for reach in reaches)


def _keys_scored(decoder: Decoder, tokens: int) -> int:
    """By the indexers, which are idle until there are more keys than they pick."""
    if not (indexer := decoder.config.indexer):
        return 0
    idle = min(tokens, indexer.tokens)
    return len(indexer.layers) * (_keys_seen(tokens, None) - _keys_seen(idle, None))


def prefill_floor_s(decoder: Decoder, prompts: Sequence[int], ceilings: Ceilings) -> float:
    """Matrix work at the matrix rate."""
    config, indexer = decoder.config, decoder.config.indexer
    products = token_weights(decoder) * sum(prompts)
    products += config.prefill_channels * sum(_keys_attended(decoder, n) for n in prompts)
    if indexer:
        products += indexer.heads * indexer.dim * sum(_keys_scored(decoder, n) for n in prompts)
    return 2 * products / ceilings.flops_per_s


def decode_floor_s(
    decoder: Decoder,
    rows: list[tuple[int, int]],
    steps: int,
    ceilings: Ceilings,
    tensors: list[CacheTensor] | None = None,
) -> float:
    """Cache and weight bytes at the copy rate, for rows of (prompt tokens, decode steps).

    cache tensors: the cache as it is stored, if not in the model's dtype
    """
    total = steps * step_bytes(decoder, sum(more for _, more in rows) / max(steps, 1))
    for tensor in tensors or decoder.config.tensors:
        read = _keys_scored if tensor.name.startswith("index") else _keys_attended
        keys = sum(read(decoder, n + more) - read(decoder, n) for n, more in rows)
        total += keys * tensor.heads * tensor.width * (tensor.dtype or decoder.dtype).itemsize
    return total / ceilings.bytes_per_s
