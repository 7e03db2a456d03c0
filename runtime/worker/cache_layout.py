"""How the layers' caches share one pool of pages. It allocates nothing.

Layers with equal caches are split into groups of equal depth, as in vLLM's hybrid allocator. A page
holds some tokens in every layer of one group, so any group can use any page: Gemma 3's 8 full and
40 window layers are six groups, over tensors that are 8 layers deep.

Where a group's entries are twice as large, its pages hold half as many tokens. The scheduler knows
one page size, the longest, and sees such a group as two *lanes*, which take its pages in turn.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch

from ...models.cache_spec import CacheSpec, CacheTensor
from .state_layout import StateLayout

MOST_PADDING = 0.1  # the share of a kind of layer's pages that a short last group may waste


class Slab(NamedTuple):
    """What a page has of one tensor in one layer. Tensors with equal slabs share their memory."""

    name: str
    values: int
    dtype: torch.dtype | None  # None: the model's

    @classmethod
    def of(cls, tensor: CacheTensor, page_size: int) -> Self:
        entries = page_size // tensor.tokens_per_entry
        return cls(tensor.name, tensor.heads * entries * tensor.width, tensor.dtype)


class CacheGroup(NamedTuple):
    """Layers with one page table."""

    spec: CacheSpec  # of its first layer
    layers: list[int]
    holders: dict[CacheTensor, list[int]]  # the layers that have each tensor
    borrowers: dict[int, int]  # further layers, each with the one whose tensors it reads
    page_size: int
    lanes: range  # the scheduler's groups that stand for it


class CacheLayout:
    def __init__(self, specs: list[CacheSpec], dtype: torch.dtype, page_size: int) -> None:
        """page_size: of the layers with the largest entries"""
        self.specs = specs
        kinds = defaultdict[tuple[int | None, CacheTensor], list[int]](list)
        for layer, spec in enumerate(specs):
            if spec.tensors and spec.lender is None:
                kinds[spec.window, spec.keys].append(layer)
        depth = _group_depth(map(len, kinds.values()))
        sizes = _page_sizes([keys for _, keys in kinds], page_size)
        self.page_size = max(sizes.values())
        self.groups: list[CacheGroup] = []
        for (_, keys), layers in kinds.items():
            for first in range(0, len(layers), depth):
                self.groups.append(self._next_group(layers[first : first + depth], sizes[keys]))
        self.depths = Counter[Slab]()
        for group in self.groups:
            held = group.holders.items()
            self.depths |= Counter({Slab.of(kind, group.page_size): len(own) for kind, own in held})
        self.page_bytes = sum(
            slab.values * (slab.dtype or dtype).itemsize * n for slab, n in self.depths.items()
        )
        self.states = None
        if pieces := [spec.state for spec in specs if spec.state]:
            keys = Slab.of(self.groups[0].spec.keys, self.page_size)
            slab_bytes = keys.values * (keys.dtype or dtype).itemsize
            self.states = StateLayout(pieces, slab_bytes, slabs=2 * self.depths[keys])

    @property
    def lanes(self) -> int:
        """The pages that `page_size` tokens take, in all layers."""
        return sum(len(group.lanes) for group in self.groups)

    @property
    def windows(self) -> list[int | None]:
        """Each lane's."""
        return [group.spec.window for group in self.groups for _ in group.lanes]

    def _next_group(self, layers: list[int], page_size: int) -> CacheGroup:
        holders = defaultdict[CacheTensor, list[int]](list)
        for layer in layers:
            for tensor in self.specs[layer].tensors:
                holders[tensor].append(layer)
        borrowers = {
            layer: spec.lender
            for layer, spec in enumerate(self.specs)
            if spec.lender is not None and spec.lender in layers
        }
        lanes = range(self.lanes, self.lanes + self.page_size // page_size)
        return CacheGroup(self.specs[layers[0]], layers, dict(holders), borrowers, page_size, lanes)


def _page_sizes(kinds: list[CacheTensor], least: int) -> dict[CacheTensor, int]:
    """At which these keys have equal slabs, wherever a power of two makes them so."""
    largest = max(keys.heads * keys.width for keys in kinds)

    def size(keys: CacheTensor) -> int:
        ratio, rest = divmod(largest, keys.heads * keys.width)
        return least * ratio if ratio.bit_count() == 1 and not rest else least

    return {keys: size(keys) for keys in kinds}


def _group_depth(counts: Iterable[int]) -> int:
    """The most layers in a group, which gives the fewest page tables, that wastes little."""
    counts = list(counts)
    fits = (d for d in range(min(counts), 0, -1) if all(-n % d <= MOST_PADDING * n for n in counts))
    return next(fits)
