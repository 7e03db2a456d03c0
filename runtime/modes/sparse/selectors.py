"""The ways of choosing the blocks that a sparse step reads."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import KeyCodes, Queries
from ....models.batch import CacheTensor
from ....models.config import DecoderConfig
from ...config.settings import Sparsity
from ...errors import log
from ...worker.cache import Cache
from ...worker.streams import upload

# With fewer than 8 words to a channel, unpacked codes have to pass through shared memory.
FAST_STRETCH_BITS = 128


class Selector(Protocol):
    """Scores blocks from summaries that it keeps in cache tensors of its own."""

    sparsity: Sparsity
    tensors: list[CacheTensor]
    stretch: int  # tokens that are summarised together; a multiple of the block size

    def summarize(
        self, cache: Cache, request_slots: Tensor, stretches: Tensor, ends: Tensor
    ) -> None:
        """Rebuild, in every layer, stretches[i] of request_slots[i], from tokens below ends[i]."""
        ...

    def score(self, cache: Cache, layer: int, q: Tensor, queries: Queries, scale: float) -> Tensor:
        """[B, Hkv, blocks] float32. The sink and local blocks need none."""
        ...


def refresh_summaries(selector: Selector, cache: Cache, stale: list[tuple[int, range]]) -> None:
    """Rebuild every stretch that holds one of these blocks of these request slots."""
    size, stretch = selector.sparsity.block_size, selector.stretch
    rows = [
        (request_slot, blocks.start * size, blocks.stop * size) for request_slot, blocks in stale
    ]
    request_slots, starts, ends = np.array(rows).T
    firsts, stops = starts // stretch, -(-ends // stretch)
    counts = stops - firsts
    stretches = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
    columns = (request_slots.repeat(counts), stretches, ends.repeat(counts))
    selector.summarize(cache, *(upload(x.astype(np.int32), cache.table.device) for x in columns))


class MinMaxSelector:
    """The most that any key within the ranges of a block's channels could score."""

    def __init__(self, config: DecoderConfig, sparsity: Sparsity, kernels: Kernels) -> None:
        self.sparsity = sparsity
        self.stretch = sparsity.block_size
        self.tensors = [CacheTensor("bounds", config.kv_heads, 2 * config.head_dim, self.stretch)]
        self._kernels = kernels

    def summarize(
        self, cache: Cache, request_slots: Tensor, stretches: Tensor, ends: Tensor
    ) -> None:
        k, bounds, scales = cache.tensors["k"], cache.tensors["bounds"], cache.scales("k")
        self._kernels.summarize_blocks(k, bounds, cache.table, request_slots, stretches, scales)

    def score(self, cache: Cache, layer: int, q: Tensor, queries: Queries, scale: float) -> Tensor:
        bounds = cache.tensors["bounds"][layer]
        return self._kernels.score_blocks(q, cache.layers[layer], bounds, queries)


class LowBitSelector:
    """A block's share of attention, as a low-bit copy of the keys predicts it."""

    def __init__(self, config: DecoderConfig, sparsity: Sparsity, kernels: Kernels) -> None:
        self.sparsity = sparsity
        self.stretch = max(sparsity.scale_tokens, sparsity.block_size)
        self.tensors = [
            CacheTensor(
                "words", config.kv_heads, config.head_dim, 16 // sparsity.key_bits, torch.int16
            ),
            CacheTensor("bins", config.kv_heads, 2 * config.head_dim, self.stretch, torch.float16),
        ]
        self._kernels = kernels
        if kernels.backend == "triton" and sparsity.key_bits * self.stretch < FAST_STRETCH_BITS:
            log.warning(
                "scoring is many times slower when --key-bits times --scale-tokens is below %d",
                FAST_STRETCH_BITS,
            )

    def summarize(
        self, cache: Cache, request_slots: Tensor, stretches: Tensor, ends: Tensor
    ) -> None:
        k, copy, scales = cache.tensors["k"], self._copy(cache, slice(None)), cache.scales("k")
        self._kernels.encode_keys(k, copy, cache.table, request_slots, stretches, ends, scales)

    def score(self, cache: Cache, layer: int, q: Tensor, queries: Queries, scale: float) -> Tensor:
        kv, copy, sparsity = cache.layers[layer], self._copy(cache, layer), self.sparsity
        return self._kernels.score_codes(q, kv, copy, queries, scale, *sparsity.block_layout)

    def _copy(self, cache: Cache, layers: int | slice) -> KeyCodes:
        words, bins = cache.tensors["words"][layers], cache.tensors["bins"][layers]
        return KeyCodes(words, bins, self.sparsity.key_bits, self.stretch)
