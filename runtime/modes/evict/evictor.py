"""Carries out one group's evictions: many rows and layers in each launch, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise, product, starmap
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ....kernels.layout import PagedKV
from ....models.decoder import Decoder
from ....models.layers.attention import Attention
from ....models.layers.latent import LatentAttention
from ...config.settings import Eviction
from ...worker.cache import GroupCache
from ...worker.streams import upload
from .chores import Compaction, Offload
from .offloading import HostCache
from .survivors import choose_survivors

MOST_SCORES = 1 << 23  # at a time; each takes 20 bytes


class Evictor:
    """Layers are counted by their place in the group, and those that borrow a cache come last."""

    def __init__(
        self, decoder: Decoder, cache: GroupCache, eviction: Eviction, max_seqs: int
    ) -> None:
        self._kernels, self._device = decoder.kernels, decoder.device
        self._cache, self._eviction = cache, eviction
        readers = [*cache.layers, *cache.borrowers]
        self.reader_of = {layer: place for place, layer in enumerate(readers)}
        self._layers = [cast(Attention, decoder.layers[layer].mixer) for layer in readers]
        self._borrowers = defaultdict[int, list[int]](list)  # by their lender
        for layer in cache.borrowers:
            self._borrowers[cache.place[layer]].append(self.reader_of[layer])
        self.host = HostCache(cache, decoder.kernels)
        self.window = eviction.window
        # A request's query at position p has the place slot * window + p % window.
        spec, places = decoder.config.mixers[cache.layers[0]], (max_seqs + 1) * self.window
        self.ring = decoder.empty(len(self._layers), places, spec.heads, spec.query_dim).zero_()
        scales = [layer.softmax["scale"] for layer in self._layers]
        self._scales = torch.tensor(scales, dtype=torch.float32, device=self._device)
        # With the layers laid end to end, a row in one layer is a sequence like any other.
        self._tensors = {name: tensor.flatten(0, 1) for name, tensor in cache.tensors.items()}
        keys = self._tensors["k"]
        self._keys = PagedKV(keys, keys, cache.table, self._tensors.get("k_scales"))

    def run(self, chores: list[Offload | Compaction]) -> None:
        alike = defaultdict[int, list[Compaction]](list)
        for chore in chores:
            if isinstance(chore, Offload):
                self.host.store(chore)
            elif chore.from_host:
                self._recall(chore)
            else:
                alike[chore.entries].append(chore)

        keys = self._cache.spec.keys
        for entries, rows in alike.items():
            queries = self.window * self.ring.shape[2] * keys.width
            most = max(1, MOST_SCORES // max(keys.heads * entries, queries // 4))
            depth = max(1, most // len(rows))
            for row, layers in product(range(0, len(rows), most), self._runs(depth)):
                self._compact(rows[row : row + most], layers)

    def _runs(self, depth: int) -> Iterator[range]:
        """Of at most so many layers with a cache. One that lends its own is alone."""
        count = len(self._cache.layers)
        lenders = (edge for layer in self._borrowers for edge in (layer, layer + 1))
        return starmap(range, pairwise(sorted({*range(0, count, depth), *lenders, count})))

    def _compact(self, rows: list[Compaction], layers: range) -> None:
        """Rows of equal length."""
        kernels, entries = self._kernels, rows[0].entries
        kv = replace(self._keys, table=self._table([row.pages for row in rows], entries, layers))
        latest, *borrowers = self._readers(rows, layers)
        slots = choose_survivors(
            kernels, self._eviction, *latest, lambda: [(0, kv)], entries, kv, borrowers
        )
        table = self._table([row.new_pages for row in rows], self._eviction.survivors, layers)
        for tensor in self._tensors.values():
            kernels.move_entries(tensor, slots, 0, tensor, table)

    def _recall(self, row: Compaction) -> None:
        """Choose from all of a prompt on the host, whose slots are its positions."""
        kernels, eviction, device = self._kernels, self._eviction, self._device
        pages = -(-row.entries // self._cache.page_size)
        kv = replace(self._keys, table=torch.arange(pages, dtype=torch.int32, device=device)[None])
        for layer in range(len(self._cache.layers)):
            layers, keys = range(layer, layer + 1), partial(self.host.keys, layer)
            latest, *borrowers = self._readers([row], layers)
            slots = choose_survivors(kernels, eviction, *latest, keys, row.entries, kv, borrowers)
            table = self._table([row.new_pages], eviction.survivors, layers)
            for first, tensors in self.host.stream(layer, *self._tensors):
                for name, chunk in tensors.items():
                    kernels.move_entries(chunk, slots, first, self._tensors[name], table)
        self.host.clear()

    def _readers(self, rows: list[Compaction], layers: range) -> list[tuple[Tensor, Tensor]]:
        """The latest queries of these layers, and then of each that borrows from them."""
        borrowers = (range(at, at + 1) for at in self._borrowers.get(layers.start, ()))
        return [self._latest_queries(rows, own) for own in (layers, *borrowers)]

    def _latest_queries(self, rows: list[Compaction], layers: range) -> tuple[Tensor, Tensor]:
        """[layers * rows, W, Hq, D] in the form that multiplies keys, and their logits' scales."""
        slots = upload(np.array([row.slot for row in rows]), self._device)
        own = slice(layers.start, layers.stop)
        latest = self.ring[own].unflatten(1, (-1, self.window))[:, slots].flatten(1, 2)
        if isinstance(self._layers[0], LatentAttention):
            pairs = zip(self._layers[own], latest, strict=True)
            latest = torch.stack([layer.absorb(q) for layer, q in pairs])
        q = self._layers[0].whole_groups(latest)
        scales = self._scales[own, None].expand(-1, len(rows)).flatten().contiguous()
        return q.reshape(-1, self.window, *q.shape[2:]), scales

    def _table(self, pages: list[dict[int, list[int]]], entries: int, layers: range) -> Tensor:
        """[layers * rows, W] int32: the pages of each row's first entries, in the flat tensors."""
        cache, width = self._cache, -(-entries // self._cache.page_size)
        firsts = np.array(layers)[:, None, None] * cache.tensors["k"].shape[1]
        table = firsts + np.array([cache.own_pages(by_lane)[:width] for by_lane in pages])
        return upload(table.reshape(-1, width).astype(np.int32), self._device)
