"""The cache's tensors and page tables, on the device."""

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.layout import PagedKV
from ...models.cache_spec import CacheTensor
from ...models.decoder import Decoder
from .cache_layout import CacheGroup, CacheLayout

FILLED_PAGES = 256  # at a time


class GroupCache:
    """One group's view. Each tensor is [layers, pages, heads, entries in a page, width]."""

    def __init__(
        self, number: int, group: CacheGroup, memory: dict[CacheTensor, Tensor], table: Tensor
    ) -> None:
        self.number, self.spec, self.layers, self.table = number, group.spec, group.layers, table
        self.window = group.spec.window
        self.tensors = {kind.name: memory[kind][: len(own)] for kind, own in group.holders.items()}
        self.page_size: int = self.tensors["k"].shape[3]
        self.place = {layer: place for place, layer in enumerate(group.layers)}
        self.views = {  # by the name of the keys, and the layer
            (kind.name, layer): self.paged({n: x[at] for n, x in self._named(kind.name)}, table)
            for kind, own in group.holders.items()
            if kind.name in ("k", "index")
            for at, layer in enumerate(own)
        }

    def kv(self, layer: int, keys: str = "k") -> PagedKV:
        return self.views[keys, layer]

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
        """width: the most pages of one sequence in one group"""
        self.layout, self.page_size, self._decoder = layout, layout.page_size, decoder

        def empty(kind: CacheTensor, depth: int) -> Tensor:
            shape = (
                depth,
                pages + 1,
                kind.heads,
                self.page_size // kind.tokens_per_entry,
                kind.width,
            )
            return torch.empty(shape, dtype=kind.dtype or decoder.dtype, device=decoder.device)

        self.memory: dict[CacheTensor, Tensor] = {}
        self.slabs = None  # [slabs, pages, floats]: the keys and values, as room for states
        if layout.states:
            keys, values = layout.groups[0].spec.tensors[:2]
            both = empty(keys, 2 * layout.depths[keys])
            self.memory[keys], self.memory[values] = both.chunk(2)
            self.slabs = both.flatten(2).view(torch.float32)
        for kind, depth in layout.depths.items():
            if kind not in self.memory:
                self.memory[kind] = empty(kind, depth)
        # With a scratch row first, and a spare one last, so that a row can be read from any page.
        shape = len(layout.groups), max_seqs + 2, width
        self.tables = torch.zeros(shape, dtype=torch.int32, device=decoder.device)
        self.groups = [
            GroupCache(number, group, self.memory, self.tables[number])
            for number, group in enumerate(layout.groups)
        ]
        self.group_of = {layer: group for group in self.groups for layer in group.layers}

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
