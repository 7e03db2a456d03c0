"""Long spans over a compressed cache read a passing copy of their pages.

Hundreds of queries read each entry, so it is cheaper to unpack it once. The copy's size depends on
lengths, so a step in a CUDA graph reads the cache as it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ....kernels.layout import Queries
from ..cache import GroupCache
from ..shape import Ints
from ..streams import upload
from .backend import HostStep

BUNDLE_TOKENS = 1 << 16  # unpacked at once, unless one sequence is longer


@dataclass(frozen=True, slots=True)
class Bundle:
    pages: Tensor  # [P] int32, of the cache: each sequence's in turn
    table: Tensor  # [B, W] int32, places in `pages`
    queries: Queries  # whose request slots are rows of that table


def bundle_bytes(channels: int, max_len: int, element_bytes: int) -> int:
    """A bound on a copy of so many channels a token, and on what it is made from."""
    return 2 * channels * element_bytes * max(BUNDLE_TOKENS, max_len)


def bundles_of(step: HostStep, cache: GroupCache) -> list[Bundle]:
    """Of the step's `extend` spans, if it can have any."""
    if step.is_replayable or not step.shape.extend:
        return []
    spans, size = step.packer.spans_of("extend"), cache.page_size
    skipped, lengths = np.zeros_like(spans.counts), spans.entries
    if cache.window:
        skipped = np.maximum(spans.ends - spans.counts + 1 - cache.window, 0) // size
        lengths = spans.ends - skipped * size
    tables, held = step.packer.requests.pages[cache.number], -(-lengths // size)
    rows = zip(spans.request_slots, skipped, held, strict=True)
    pages = [tables[slot, first : first + count] for slot, first, count in rows]

    def bundle(some: slice) -> Bundle:
        table = (held[some].cumsum() - held[some])[:, None] + np.arange(held[some].max())
        queries = spans.first_rows[some], spans.counts[some], np.arange(len(table)), lengths[some]
        columns = np.concatenate(pages[some]), table, *queries
        own, places, *lines = (upload(x.astype(np.int32), cache.table.device) for x in columns)
        return Bundle(own, places, Queries(*lines, longest=int(spans.counts[some].max())))

    return list(map(bundle, _runs(lengths)))


def _runs(lengths: Ints) -> Iterator[slice]:
    first, tokens = 0, 0
    for index, length in enumerate(lengths.tolist()):
        if tokens and tokens + length > BUNDLE_TOKENS:
            yield slice(first, index)
            first, tokens = index, 0
        tokens += length
    yield slice(first, None)
