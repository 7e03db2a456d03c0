"""Carries out a plan's evictions: many rows and layers in each launch, in bounded memory."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from ....kernels.layout import PagedKV
from ....models.decoder import Decoder
from ...config.settings import Eviction
from ...scheduler.plan import Compaction, Plan
from ...scheduler.scheduler import Limits
from ...worker.cache import Cache
from ...worker.streams import upload
from .offloading import HostCache
from .survivors import choose_survivors

MOST_SCORES = 1 << 23  # at a time; each takes 20 bytes


def evictor_bytes(decoder: Decoder, eviction: Eviction, limits: Limits) -> int:
    """The latest queries, the scores, and the parts of attention to a prompt on the host."""
    config, element_bytes = decoder.config, decoder.dtype.itemsize
    queries = config.layers * (limits.request_slots + 1) * eviction.window * config.heads
    total = queries * config.query_dim * element_bytes + 20 * MOST_SCORES
    if not eviction.compress_prompts:
        total += 3 * limits.step_tokens * config.heads * config.value_dim * torch.float32.itemsize
        chunk = max(limits.step_tokens, eviction.kv_budget)
        total += 4 * chunk * config.kv_heads * config.head_dim * element_bytes
    return total


class Evictor:
    def __init__(
        self, decoder: Decoder, cache: Cache, eviction: Eviction, request_slots: int
    ) -> None:
        config = decoder.config
        self._decoder, self._cache, self._eviction = decoder, cache, eviction
        self.host = HostCache(cache, decoder.kernels)
        self.window = eviction.window
        # A request slot's query at position p has the place request slot * window + p % window.
        self.ring = decoder.embedding.new_zeros(
            config.layers, (request_slots + 1) * self.window, config.heads, config.query_dim
        )
        self._scales = torch.tensor(config.scales, dtype=torch.float32, device=decoder.device)
        # With the layers laid end to end, a row in one layer is a sequence like any other.
        self._tensors = {name: tensor.flatten(0, 1) for name, tensor in cache.tensors.items()}
        keys = self._tensors["k"]
        self._keys = PagedKV(keys, keys, cache.table, self._tensors.get("k_scales"))

    def run(self, plan: Plan) -> None:
        if plan.offload:
            self.host.store(plan.offload)
        alike = defaultdict[int, list[Compaction]](list)
        for compaction in plan.compactions:
            if compaction.from_host:
                self._recall(compaction)
            else:
                alike[compaction.entries].append(compaction)

        config = self._decoder.config
        for entries, rows in alike.items():
            queries = self.window * config.heads * config.head_dim
            most = max(1, MOST_SCORES // max(config.kv_heads * entries, queries // 4))
            depth = max(1, most // len(rows))
            for row, layer in product(range(0, len(rows), most), range(0, config.layers, depth)):
                self._compact(rows[row : row + most], range(config.layers)[layer : layer + depth])

    def _compact(self, rows: list[Compaction], layers: range) -> None:
        """Rows of equal length."""
        kernels, entries = self._decoder.kernels, rows[0].entries
        kv = replace(self._keys, table=self._table([row.pages for row in rows], entries, layers))
        latest = self._latest_queries(rows, layers)
        slots = choose_survivors(kernels, self._eviction, *latest, lambda: [(0, kv)], entries, kv)
        table = self._table([row.new_pages for row in rows], self._eviction.survivors, layers)
        for tensor in self._tensors.values():
            kernels.move_entries(tensor, slots, 0, tensor, table)

    def _recall(self, row: Compaction) -> None:
        """Choose from all of a prompt on the host, whose slots are its positions."""
        kernels, eviction, device = self._decoder.kernels, self._eviction, self._decoder.device
        pages = -(-row.entries // self._cache.page_size)
        kv = replace(self._keys, table=torch.arange(pages, dtype=torch.int32, device=device)[None])
        for layer in range(self._decoder.config.layers):
            layers, keys = range(layer, layer + 1), partial(self.host.keys, layer)
            latest = self._latest_queries([row], layers)
            slots = choose_survivors(kernels, eviction, *latest, keys, row.entries, kv)
            table = self._table([row.new_pages], eviction.survivors, layers)
            for first, tensors in self.host.stream(layer, *self._tensors):
                for name, chunk in tensors.items():
                    kernels.move_entries(chunk, slots, first, self._tensors[name], table)
        self.host.clear()

    def _latest_queries(self, rows: list[Compaction], layers: range) -> tuple[Tensor, Tensor]:
        """The latest queries [layers * rows, W, Hq, D], and their logits' scales."""
        request_slots = upload(np.array([row.request_slot for row in rows]), self._decoder.device)
        own = slice(layers.start, layers.stop)
        latest = self.ring[own].unflatten(1, (-1, self.window))[:, request_slots]
        q = self._decoder.against_keys(latest.flatten(1, 2), layers)
        scales = self._scales[own, None].expand(-1, len(rows)).flatten().contiguous()
        return q.reshape(-1, self.window, *q.shape[2:]), scales

    def _table(self, pages: list[list[int]], entries: int, layers: range) -> Tensor:
        """[layers * rows, W] int32: the pages of each row's first entries, in the flat tensors."""
        width = -(-entries // self._cache.page_size)
        firsts = np.array(layers)[:, None, None] * self._cache.tensors["k"].shape[1]
        table = firsts + np.array([own[:width] for own in pages])
        return upload(table.reshape(-1, width).astype(np.int32), self._decoder.device)
