"""The cache's tensors and page tables, on the device."""

from itertools import chain

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.layout import PagedKV
from ...models.decoder import Decoder
from .cache_layout import CacheGroup, CacheLayout, Slab
from .shape import ALIGNMENT

FILLED_PAGES = 256  # at a time


class GroupCache:
    """One group's view. Each tensor is [layers, pages, heads, entries in a page, width]."""

    def __init__(
        self, number: int, group: CacheGroup, memory: dict[Slab, Tensor], table: Tensor
    ) -> None:
        self.number, self.spec, self.layers, self.table = number, group.spec, group.layers, table
        self.window, self.page_size, self.lanes = group.spec.window, group.page_size, group.lanes
        self.borrowers, self.tensors = group.borrowers, dict[str, Tensor]()
        for kind, own in group.holders.items():
            slabs = memory[Slab.of(kind, self.page_size)][: len(own)]
            self.tensors[kind.name] = slabs.unflatten(2, (kind.heads, -1, kind.width))
        self.place = {layer: place for place, layer in enumerate(group.layers)}
        self.views = {  # by the name of the keys, and the layer
            (kind.name, layer): self.paged({n: x[at] for n, x in self._named(kind.name)}, table)
            for kind, own in group.holders.items()
            if kind.name in ("k", "index")
            for at, layer in enumerate(own)
        }
        for layer, lender in self.borrowers.items():
            self.place[layer], self.views["k", layer] = self.place[lender], self.kv(lender)

    def kv(self, layer: int, keys: str = "k") -> PagedKV:
        return self.views[keys, layer]

    def own_pages(self, by_lane: dict[int, list[int]]) -> list[int]:
        """A sequence's in order, from those that the scheduler gave it."""
        return list(chain(*zip(*(by_lane[lane] for lane in self.lanes), strict=True)))

    def paged(self, tensors: dict[str, Tensor], table: Tensor) -> PagedKV:
        """Of one layer's tensors, wherever they are. Without values, the keys stand for them."""
        k, k_scales = tensors["k"], tensors.get("k_scales")
        v = tensors.get("v", k)[..., : self.spec.value_dim]
        return PagedKV(k, v, table, k_scales, tensors.get("v_scales", k_scales))

    def _named(self, keys: str) -> list[tuple[str, Tensor]]:
        """The tensors that `paged` needs for these keys, under the names that it knows."""
        sources = {"k": keys, "k_scales": f"{keys}_scales"}
        if keys == "k":
            sources |= {"v": "v", "v_scales": "v_scales"}
        return [(name, self.tensors[own]) for name, own in sources.items() if own in self.tensors]


class KVCache:
    """It starts uninitialised."""

    def __init__(
        self, decoder: Decoder, layout: CacheLayout, pages: int, max_seqs: int, width: int
    ) -> None:
        """width: the most pages of one sequence in one lane"""
        self.layout, self._decoder = layout, decoder

        def empty(slab: Slab, depth: int) -> Tensor:
            shape = depth, pages + 1, slab.values
            return torch.empty(shape, dtype=slab.dtype or decoder.dtype, device=decoder.device)

        self.memory: dict[Slab, Tensor] = {}
        self.slabs = None  # [slabs, pages, floats]: the keys and values, as room for states
        if layout.states:
            keys, values = (Slab.of(x, layout.page_size) for x in layout.groups[0].spec.tensors[:2])
            both = empty(keys, 2 * layout.depths[keys])
            self.memory[keys], self.memory[values] = both.chunk(2)
            self.slabs = both.view(torch.float32)
        for slab, depth in layout.depths.items():
            if slab not in self.memory:
                self.memory[slab] = empty(slab, depth)
        width *= max(len(group.lanes) for group in layout.groups)
        # With a scratch row first, and a spare one last, so that a row can be read from any page.
        slots = max_seqs + 2
        shape = len(layout.groups), slots + -slots % ALIGNMENT, width
        self.tables = torch.zeros(shape, dtype=torch.int32, device=decoder.device)
        self.groups = [
            GroupCache(number, group, self.memory, self.tables[number])
            for number, group in enumerate(layout.groups)
        ]
        self.group_of = {layer: group for group in self.groups for layer in group.place}

    def fill_randomly(self) -> None:
        """With no large copy: the allocator would carve something lasting out of it, and pin it."""
        for group in self.groups:
            mixer = self._decoder.config.mixers[group.layers[0]]
            for name in (kind.name for kind in mixer.cache.tensors):
                tensor, scales = group.tensors[name], group.tensors.get(f"{name}_scales")
                for first in range(0, tensor.shape[1], FILLED_PAGES):
                    pages = slice(first, first + FILLED_PAGES)
                    values = torch.randn_like(tensor[0, pages], dtype=self._decoder.dtype)
                    if scales is not None:
                        values, scales[:, pages] = fp8.quantize_rows(values)
                    tensor[:, pages] = values
