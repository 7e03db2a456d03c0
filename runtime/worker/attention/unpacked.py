"""Long spans over a compressed cache: FP8, or latent rows.

Hundreds of queries read each entry, so it is cheaper to unpack their pages once, into a passing
copy of plain keys and values. The copy's size depends on lengths, so a CUDA graph cannot hold it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....kernels import fp8
from ....kernels.backend import Kernels
from ....kernels.layout import PagedKV, Queries
from ....models.batch import LatentForms
from ....models.config import DecoderConfig
from ..packing import Ints, RequestSlots
from ..streams import upload

BUNDLE_TOKENS = 1 << 16  # unpacked at once, unless one sequence is longer
MOST_HEADS = 8  # expanded at once


def unpacking_bytes(config: DecoderConfig, max_len: int, element_bytes: int) -> int:
    """A bound on the copy and what it is made from."""
    widths = 2 * config.kv_heads * config.head_dim
    if config.latent:
        widths += _heads_at_once(config.heads) * config.prefill_channels // config.heads
    return 2 * widths * element_bytes * max(BUNDLE_TOKENS, max_len)


def _heads_at_once(heads: int) -> int:
    """A divisor, so that every slice of heads has the same kernel."""
    return max(count for count in range(1, MOST_HEADS + 1) if heads % count == 0)


@dataclass(frozen=True, slots=True)
class Bundle:
    pages: Tensor  # [P] int32, of the cache: each sequence's in turn
    table: Tensor  # [B, W] int32, places in `pages`
    queries: Queries  # whose request slots are rows of that table


class Unpacker:
    def __init__(
        self, kernels: Kernels, spans: Ints, tokens: int, known: RequestSlots, device: torch.device
    ) -> None:
        """spans [4, B]: first row, count, request slot and cached length, among `tokens`."""
        self._kernels = kernels
        self._bundles = [_bundle(some, known, device) for some in _bundled(spans)]
        is_other = np.ones(tokens, bool)
        for first_row, count in spans[:2].T:
            is_other[first_row : first_row + count] = False
        others = is_other.nonzero()[0]
        self.other_rows = upload(others, device)  # those of no span here
        self.others_end = int(others.max(initial=-1)) + 1

    def attend(self, kv: PagedKV, q: Tensor, out: Tensor, scale: float, window: int | None) -> None:
        """As `extend` over these spans."""
        for bundle in self._bundles:
            k = fp8.cached(kv.k, kv.k_scales, bundle.pages, q.dtype)
            v = fp8.cached(kv.v, kv.v_scales, bundle.pages, q.dtype)
            self._kernels.extend(q, PagedKV(k, v, bundle.table), bundle.queries, out, scale, window)

    def attend_latent(self, kv: PagedKV, q: Tensor, forms: LatentForms, scale: float) -> Tensor:
        """[T, H, Dv], with anything in the other rows."""
        outputs, count = [], _heads_at_once(q.shape[1])
        for first in range(0, q.shape[1], count):
            heads = slice(first, first + count)
            own, out = q[:, heads].contiguous(), q.new_empty(len(q), count, forms.value_dim)
            for bundle in self._bundles:
                rows = fp8.cached(kv.k, kv.k_scales, bundle.pages, q.dtype)
                expanded = PagedKV(*forms.expand(rows, heads), bundle.table)
                self._kernels.extend(own, expanded, bundle.queries, out, scale)
            outputs.append(out)
        return torch.cat(outputs, 1)


def _bundled(spans: Ints) -> Iterator[Ints]:
    first, tokens = 0, 0
    for index, kv_len in enumerate(spans[3].tolist()):
        if tokens and tokens + kv_len > BUNDLE_TOKENS:
            yield spans[:, first:index]
            first, tokens = index, 0
        tokens += kv_len
    yield spans[:, first:]


def _bundle(spans: Ints, known: RequestSlots, device: torch.device) -> Bundle:
    first_rows, counts, request_slots, kv_lens = spans
    held = -(-kv_lens // known.page_size)
    pages = np.concatenate(
        [known.pages[request_slot, :n] for request_slot, n in zip(request_slots, held, strict=True)]
    )
    table = (held.cumsum() - held)[:, None] + np.arange(held.max())
    columns = (pages, table, first_rows, counts, np.arange(len(request_slots)), kv_lens)
    own_pages, own_table, *lines = (upload(column.astype(np.int32), device) for column in columns)
    return Bundle(own_pages, own_table, Queries(*lines, longest=int(counts.max())))
