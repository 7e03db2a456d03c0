"""Spans that share a prefix read it once between them, and then each its own entries.

The result is dense attention's, so whether a step shares may depend on who is in it.
"""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ....kernels.layout import PrefixWork, Queries
from ....models.batch import Query
from ....models.layers.attention import Attention
from ...scheduler.scheduler import Limits
from ..shape import ALIGNMENT, Ints, Shape, SpanColumns, largest_shape
from ..streams import upload
from .backend import AttentionBackend, HostStep, Spans, StackedBackend
from .prefix_runs import MOST_LEVELS, find_runs, list_work

SHARED_PREFIX = "shared prefix"  # its variant of a step
KINDS = ("dense", "short")
# A span of more (token, query head) pairs to a KV head fills a tile without sharing it.
MOST_PAIRS = 63
MOST_TOKENS = 2048  # that share in one step, which bounds the memory of their parts
SPARE_PARTS = 2048  # for splitting few long runs over the card
LEAST_RUN_TOKENS = 128
# In a layer, to pay for two more kernels. What rows read at the same time, a GPU's L2 serves.
LEAST_SAVED_BYTES = {"cuda": 48 << 20, "cpu": 2 << 20}


class SharedPrefixBackend(StackedBackend):
    def __init__(self, below: AttentionBackend, like: Tensor, limits: Limits) -> None:
        """like: [0, Hq, any], in the queries' type"""
        super().__init__(below)
        cache, kv = self.cache, self.cache.kv(self.cache.layers[0])
        self._group, self._tiling = (
            like.shape[1] // kv.k.shape[1],
            self.kernels.prefix_tiling(like, kv),
        )
        page_bytes = kv.k[0].nbytes * (1 if kv.shares_rows else 2)
        self._least_saved = LEAST_SAVED_BYTES[like.device.type] / page_bytes
        # A table whose row slot * width + page is a sequence's pages from that one on.
        slots, self._width = cache.table.shape
        self._from_any_page = cache.table.as_strided(
            ((slots - 1) * self._width, self._width), (1, 1)
        )
        # A graph reads the work from here.
        largest = largest_shape(limits)
        items = _most_parts(largest) * -(-self._group // self._tiling.pairs)
        self._buffer = like.new_zeros(_starts(largest)[-1] + 6 * items, dtype=torch.int32)
        self._spans_key: object = None
        self._work: PrefixWork | None = None
        self._suffixes: dict[str, tuple[Tensor, Tensor]] = {}  # table rows, and skipped tokens

    def prepare(self, step: HostStep) -> None:
        super().prepare(step)
        packer, shape = step.packer, step.shape
        kinds = [packer.spans_of(kind) for kind in KINDS]
        # While the same rows decode, the list on the device still holds.
        key = shape, *(x.tobytes() for spans in kinds for x in spans[:3])
        if key != self._spans_key or packer.plan.page_tables:
            self._spans_key = key
            self._work = self._upload_work(packer.requests.pages[self.cache.number], kinds, shape)
        if self._work:
            step.variants.append(SHARED_PREFIX)

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        if not self._work:
            return self.below.forward(layer, query, spans)
        if layer.index == self.cache.layers[0]:
            self._own = [self._own_part(kind, getattr(spans, kind)) for kind in KINDS]
        kernels, q, kv = self.kernels, query.q, self.cache.kv(layer.index)
        out = self.below.forward(layer, query, spans._replace(dense=None, short=None))
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        suffixes = replace(kv, table=self._from_any_page)
        for attend, own in zip((kernels.decode, kernels.short_pass), self._own, strict=True):
            if own:
                attend(q, suffixes, own, out, out_log_sums=log_sums, **layer.softmax)
        scale, cap = layer.softmax["scale"], layer.softmax["cap"]  # the own part has the sinks
        kernels.add_prefixes(q, kv, self._work, out, log_sums, scale, cap)
        return out

    def _own_part(self, kind: str, queries: Queries | None) -> Queries | None:
        rows, skipped = self._suffixes[kind]
        return queries and replace(queries, request_slots=rows, kv_lens=queries.kv_lens - skipped)

    def _upload_work(
        self, table: Ints, kinds: list[SpanColumns[Ints]], shape: Shape
    ) -> PrefixWork | None:
        spans, size = (
            SpanColumns(*map(np.concatenate, zip(*kinds, strict=True))),
            self.cache.page_size,
        )
        is_narrow = spans.counts * self._group <= MOST_PAIRS
        may_share = is_narrow & ((spans.counts * is_narrow).cumsum() <= MOST_TOKENS)
        limits = (spans.entries - spans.counts) // size * may_share
        runs = find_runs(table, spans.request_slots, limits, -(-LEAST_RUN_TOKENS // size))
        if not runs or runs.saved_pages < self._least_saved:
            return None
        sizes = shape.tokens, self._group, size, self._tiling, _most_parts(shape)
        work = list_work(runs, spans.first_rows, spans.counts, *sizes)
        dense, rows = len(kinds[0].counts), spans.request_slots * self._width + runs.covered
        sections = [
            [len(work.items)],
            *(
                column[some]
                for some in np.s_[:dense, dense:]
                for column in (rows, runs.covered * size)
            ),
            work.member_rows,
            work.member_parts,
            work.part_counts.cumsum() - work.part_counts,
            work.part_counts,
            work.items.ravel(),
        ]
        starts = _starts(shape)
        packed = np.zeros(starts[-1] + work.items.size, np.int32)
        for start, section in zip(starts, sections, strict=True):
            packed[start : start + len(section)] = section
        self._buffer[: len(packed)] = upload(packed, self._buffer.device)
        return self._views(shape, len(work.items))

    def _views(self, shape: Shape, items: int) -> PrefixWork:
        pairs = zip(_starts(shape), (*_sizes(shape), 6 * items), strict=True)
        count, *suffixes, rows, parts, firsts, counts, listed = (
            self._buffer[start : start + size] for start, size in pairs
        )
        self._suffixes = {"dense": (suffixes[0], suffixes[1]), "short": (suffixes[2], suffixes[3])}
        return PrefixWork(
            count, listed.view(-1, 6), rows, parts, firsts, counts, _most_parts(shape)
        )


def _most_members(shape: Shape) -> int:
    return MOST_LEVELS * min(shape.tokens, MOST_TOKENS)


def _most_parts(shape: Shape) -> int:
    return _most_members(shape) + SPARE_PARTS


def _sizes(shape: Shape) -> list[int]:
    """Of the buffer's sections, but for the items, which come last."""
    pairs = shape.dense, shape.short, _most_members(shape), shape.tokens
    return [1, *(size for size in pairs for _ in range(2))]


def _starts(shape: Shape) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in _sizes(shape)), initial=0))
