"""How the layers' caches share one pool of pages. It allocates nothing.

Layers with equal caches are split into groups of equal depth, as in vLLM's hybrid allocator. A page
holds `page_size` tokens in every layer of one group, so any group can use any page: Gemma 3's 8
full and 40 window layers are six groups, over tensors that are 8 layers deep.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...models.cache_spec import CacheSpec, CacheTensor
from .state_layout import StateLayout

MOST_PADDING = 0.1  # the share of a kind of layer's pages that a short last group may waste


class CacheGroup(NamedTuple):
    """Layers with one page table."""

    spec: CacheSpec  # of its first layer
    layers: list[int]
    holders: dict[CacheTensor, list[int]]  # the layers that have each tensor


class CacheLayout:
    def __init__(self, specs: list[CacheSpec], dtype: torch.dtype, page_size: int) -> None:
        self.specs, self.page_size = specs, page_size
        kinds = defaultdict[object, list[int]](list)
        for layer, spec in enumerate(specs):
            if spec.tensors:
                kinds[spec.window, spec.keys].append(layer)
        depth = _group_depth(map(len, kinds.values()))
        self.groups = [
            self._group(layers[first : first + depth])
            for layers in kinds.values()
            for first in range(0, len(layers), depth)
        ]
        # Groups whose tensors are alike use the same memory for them.
        self.depths = Counter[CacheTensor]()
        for group in self.groups:
            self.depths |= Counter({tensor: len(own) for tensor, own in group.holders.items()})
        token_bytes = sum(tensor.token_bytes(dtype) * n for tensor, n in self.depths.items())
        self.page_bytes = int(token_bytes * page_size)
        self.states = None
        if pieces := [spec.state for spec in specs if spec.state]:
            keys = self.groups[0].spec.keys
            slab_bytes = int(keys.token_bytes(dtype) * page_size)
            self.states = StateLayout(pieces, slab_bytes, slabs=2 * self.depths[keys])

    @property
    def windows(self) -> list[int | None]:
        """Each group's."""
        return [group.spec.window for group in self.groups]

    def _group(self, layers: list[int]) -> CacheGroup:
        holders = defaultdict[CacheTensor, list[int]](list)
        for layer in layers:
            for tensor in self.specs[layer].tensors:
                holders[tensor].append(layer)
        return CacheGroup(self.specs[layers[0]], layers, dict(holders))


def _group_depth(counts: Iterable[int]) -> int:
    """The most layers in a group, which gives the fewest page tables, that wastes little."""
    counts = list(counts)
    fits = (d for d in range(min(counts), 0, -1) if all(-n % d <= MOST_PADDING * n for n in counts))
    return next(fits)
