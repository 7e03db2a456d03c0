"""Keeps each row's latest queries, evicts between steps, and attends to a prompt on the host."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ....kernels.layout import Queries
from ....models.batch import Query
from ....models.decoder import Decoder
from ....models.layers.attention import Attention
from ...config.settings import Eviction
from ...scheduler.scheduler import Limits
from ...worker.attention.backend import AttentionBackend, HostStep, Spans, StackedBackend
from ...worker.shape import largest_shape
from ...worker.streams import upload
from .chores import Compaction, Offload, OverHost
from .evictor import Evictor


class EvictingBackend(StackedBackend):
    keeps_queries = True

    def __init__(
        self, below: AttentionBackend, decoder: Decoder, eviction: Eviction, limits: Limits
    ) -> None:
        super().__init__(below)
        self._evictor = Evictor(decoder, self.cache, eviction, limits.max_seqs)
        # Of each token's query in the evictor's ring, or 0. A graph reads it from here.
        tokens = largest_shape(limits).tokens
        self._places = torch.zeros(tokens, dtype=torch.int32, device=decoder.device)
        self._over_host: tuple[slice, Queries] | None = None

    def prepare(self, step: HostStep) -> None:
        chores, self._over_host = step.packer.plan.chores, None
        if moves := [chore for chore in chores if isinstance(chore, Offload | Compaction)]:
            step.timed(partial(self._evictor.run, moves))
        for chore in chores:
            if isinstance(chore, OverHost):
                self._over_host = self._span(step, chore.span)
        self._places[: step.shape.tokens] = self._upload(self._ring_places(step))
        super().prepare(step)

    def observe(self, layer: Attention, query: Query) -> None:
        ring = self._evictor.ring[self._evictor.reader_of[layer.index]]
        self.kernels.remember_queries(query.q, self._places[: len(query.q)], ring)
        super().observe(layer, query)

    def forward(self, layer: Attention, query: Query, spans: Spans) -> Tensor:
        out = self.below.forward(layer, query, spans)
        if self._over_host:
            (rows, span), q = self._over_host, query.q
            attended = self._evictor.host.attend(layer, layer.absorb(q[rows]), span)
            out[rows] = layer.emit(attended.to(q.dtype))
        return out

    def _ring_places(self, step: HostStep) -> np.ndarray:
        """Only a span's latest tokens have one, or two of them would race for it."""
        spans, window = step.packer.spans, self._evictor.window
        behind = spans.last_rows.repeat(spans.counts) - np.arange(spans.counts.sum())
        positions = (spans.ends - 1).repeat(spans.counts) - behind
        places = spans.request_slots.repeat(spans.counts) * window + positions % window
        return np.pad(places * (behind < window), (0, step.shape.tokens - len(places)))

    def _span(self, step: HostStep, index: int) -> tuple[slice, Queries]:
        """Its rows, and the span as the only one of those rows."""
        spans = step.packer.spans
        first, count = int(spans.first_rows[index]), int(spans.counts[index])
        values = 0, count, spans.request_slots[index], spans.entries[index]
        columns = (self._upload(np.array([value])) for value in values)
        return slice(first, first + count), Queries(*columns, longest=count)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(values.astype(np.int32), self._places.device)
