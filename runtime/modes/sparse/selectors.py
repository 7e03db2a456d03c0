"""The ways of choosing the blocks that a sparse step reads."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import KeyCodes, PagedKV, Queries, Selection
from ....models.cache_spec import CacheTensor
from ....models.layers.attention import Attention
from ...config.settings import Sparsity
from ...errors import log
from ...worker.cache import GroupCache

# With fewer than 8 words to a channel, unpacked codes have to pass through shared memory.
FAST_STRETCH_BITS = 128


class Stretches(NamedTuple):
    """Runs of tokens whose summaries are to be built. Each column is [N] int32."""

    request_slots: Tensor
    numbers: Tensor
    ends: Tensor  # only the tokens before this count


class Choosers(NamedTuple):
    """Rows that read sparsely, in one layer."""

    q: Tensor  # [T, Hq, D]
    kv: PagedKV  # its table may be cut short, to the pages of these rows
    queries: Queries
    kept: Tensor  # [B] int32, the blocks that each may read


class Selector(ABC):
    """Chooses blocks from summaries that it keeps in cache tensors of its own."""

    stretch: int  # tokens that are summarised together; a multiple of the block size

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity, self.stretch = sparsity, sparsity.block_size

    def check_speed(self, kernels: Kernels) -> None:  # noqa: B027
        """Warn of settings that these kernels are slow at."""

    @abstractmethod
    def tensors(self, keys: CacheTensor) -> list[CacheTensor]: ...

    @abstractmethod
    def summarize(self, kernels: Kernels, cache: GroupCache, stretches: Stretches) -> None:
        """In every layer of the group."""

    @abstractmethod
    def choose(
        self, kernels: Kernels, cache: GroupCache, layer: Attention, rows: Choosers
    ) -> Selection: ...


class MinMaxSelector(Selector):
    """The most that any key within the ranges of a block's channels could score."""

    def tensors(self, keys: CacheTensor) -> list[CacheTensor]:
        return [CacheTensor("bounds", keys.heads, 2 * keys.width, self.stretch)]

    def summarize(self, kernels: Kernels, cache: GroupCache, stretches: Stretches) -> None:
        tensors, blocks = cache.tensors, (stretches.request_slots, stretches.numbers)
        scales = tensors.get("k_scales")
        kernels.summarize_blocks(tensors["k"], tensors["bounds"], cache.table, *blocks, scales)

    def choose(
        self, kernels: Kernels, cache: GroupCache, layer: Attention, rows: Choosers
    ) -> Selection:
        q, kv, queries, kept = rows
        bounds = cache.tensors["bounds"][cache.place[layer.index]]
        scores = kernels.score_blocks(q, kv, bounds, queries)
        return kernels.top_blocks(scores, kv, queries, kept, *self.sparsity.block_layout)


class LowBitSelector(Selector):
    """A block's share of attention, as a low-bit copy of the keys predicts it, with no soft cap."""

    def __init__(self, sparsity: Sparsity) -> None:
        super().__init__(sparsity)
        self.stretch = max(sparsity.scale_tokens, sparsity.block_size)

    def check_speed(self, kernels: Kernels) -> None:
        if (
            kernels.backend == "triton"
            and self.sparsity.key_bits * self.stretch < FAST_STRETCH_BITS
        ):
            log.warning(
                "scoring is many times slower when --key-bits times --scale-tokens is below %d",
                FAST_STRETCH_BITS,
            )

    def tensors(self, keys: CacheTensor) -> list[CacheTensor]:
        return [
            CacheTensor("words", keys.heads, keys.width, 16 // self.sparsity.key_bits, torch.int16),
            CacheTensor("bins", keys.heads, 2 * keys.width, self.stretch, torch.float16),
        ]

    def summarize(self, kernels: Kernels, cache: GroupCache, stretches: Stretches) -> None:
        k, scales = cache.tensors["k"], cache.tensors.get("k_scales")
        kernels.encode_keys(k, self._copy(cache, slice(None)), cache.table, *stretches, scales)

    def choose(
        self, kernels: Kernels, cache: GroupCache, layer: Attention, rows: Choosers
    ) -> Selection:
        return self._best(kernels, layer, rows, self._copy(cache, cache.place[layer.index]))

    def _best(
        self, kernels: Kernels, layer: Attention, rows: Choosers, copy: KeyCodes
    ) -> Selection:
        q, kv, queries, kept = rows
        scale, layout = layer.softmax["scale"], self.sparsity.block_layout
        scores = kernels.score_codes(q, kv, copy, queries, scale, *layout, layer.group_sinks)
        return kernels.top_blocks(scores, kv, queries, kept, *layout)

    def _copy(self, cache: GroupCache, layers: int | slice) -> KeyCodes:
        words, bins = cache.tensors["words"][layers], cache.tensors["bins"][layers]
        return KeyCodes(words, bins, self.sparsity.key_bits, self.stretch)


class BucketSelector(LowBitSelector):
    """The same estimate, shared out and ranked within buckets, which suits very small blocks."""

    def _best(
        self, kernels: Kernels, layer: Attention, rows: Choosers, copy: KeyCodes
    ) -> Selection:
        (q, kv, queries, kept), layout = rows, self.sparsity.block_layout
        return kernels.top_of_buckets(q, kv, copy, queries, kept, layer.softmax["scale"], *layout)


SELECTORS: dict[str, type[Selector]] = {
    "lowbit": LowBitSelector,
    "buckets": BucketSelector,
    "minmax": MinMaxSelector,
}
