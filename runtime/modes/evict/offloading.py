"""A prompt that outgrows the cache: its entries wait in pinned host memory, and visit the device
one layer of one chunk at a time.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
import torch
from torch import Tensor

from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries
from ....models.layers.attention import Attention
from ...worker.cache import GroupCache
from ...worker.streams import download, upload
from .chores import Offload

# Of the free memory. Pinned blocks are rounded up to a power of two, so up to twice this is taken.
HOST_MEMORY_SHARE = 0.4


def host_tokens(token_bytes: float) -> int:
    return int(psutil.virtual_memory().available * HOST_MEMORY_SHARE / token_bytes)


class HostCache:
    """Of one group, whose layers are counted by their place in it."""

    def __init__(self, cache: GroupCache, kernels: Kernels) -> None:
        self._cache, self._kernels, self._device = cache, kernels, cache.table.device
        # By a chunk's first position: each tensor's layers, as [pages, heads, page_size, width].
        self._chunks: dict[int, dict[str, list[Tensor]]] = {}

    def store(self, offload: Offload) -> None:
        if offload.first == 0:  # the last prompt may have been preempted
            self.clear()
        pages = upload(np.array(self._cache.own_pages(offload.pages)), self._device)
        self._chunks[offload.first] = {
            name: [download(layer[pages]) for layer in tensor]
            for name, tensor in self._cache.tensors.items()
        }

    def clear(self) -> None:
        self._chunks = {}

    def stream(self, layer: int, *names: str) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each chunk's first position, and those named tensors that it has, on the device."""
        for first, tensors in self._chunks.items():
            held = {name: tensors[name][layer] for name in names if name in tensors}
            yield first, {name: x.to(self._device, non_blocking=True) for name, x in held.items()}

    def keys(self, layer: int) -> Iterator[tuple[int, PagedKV]]:
        for first, tensors in self.stream(layer, "k", "k_scales"):
            yield first, self._paged(tensors)

    def attend(self, layer: Attention, q: Tensor, span: Queries) -> Tensor:
        """[count, Hq, Dv] float32: one span's attention to its own pages and to all chunks here."""
        attend = partial(self._kernels.attend_in_part, **layer.softmax)
        out, log_sum = attend(q, self._cache.kv(layer.index), span, causal=True)
        for _, tensors in self.stream(self._cache.place[layer.index], *self._cache.tensors):
            kv, slot = self._paged(tensors), torch.zeros_like(span.request_slots)
            length = torch.full_like(slot, len(kv.k) * kv.page_size)
            whole = Queries(span.first_rows, span.counts, slot, length, span.longest)
            part, part_log_sum = attend(q, kv, whole, causal=False, sinks=None)  # counted above
            log_sum = torch.logaddexp2(log_sum, part_log_sum)
            out.lerp_(part, (part_log_sum - log_sum).exp2()[..., None])
        return out

    def _paged(self, tensors: dict[str, Tensor]) -> PagedKV:
        table = torch.arange(len(tensors["k"]), dtype=torch.int32, device=self._device)[None]
        return self._cache.paged(tensors, table)
