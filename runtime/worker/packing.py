"""Lays a plan out as one array of integers, so that a step costs one copy to the device.

The layout depends only on the step's `Shape`. Rounding shapes up lets a few CUDA graphs serve all
small steps; all padding is zeros, which points at the scratch page and the scratch request slot.
"""

import struct
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..scheduler.plan import PENDING, SCRATCH_SLOT, Plan, Read, Span

Ints = NDArray[np.int32]
Array = TypeVar("Array", Ints, Tensor)

# A span of at most this many tokens, behind at least this many, is too narrow to fill the card
# unless its cache is split.
SHORT_PASS_TOKENS = 128
SHORT_PASS_PREFIX = 1024
# What a request slot asks of a step beyond a plain draw, as bits.
PROCESSED, GUIDED, LOGPROBS, TOP_LOGPROBS = 1, 2, 4, 8
ALIGNMENT = 4  # entries: Triton compiles again for a pointer that is off a 16-byte boundary


class Shape(NamedTuple):
    """A step's sizes. Its spans fall into four groups, each served by one attention kernel."""

    tokens: int
    logits: int
    dense: int  # one token, read in full
    sparse: int  # one token, read sparsely
    extend: int  # many tokens
    short: int  # few tokens over a long cache
    longest_short: int
    checks_drafts: bool = False
    processes_logits: bool = False
    logprobs: bool = False
    top_count: bool = False  # the likeliest tokens are reported too

    def rounded(self) -> "Shape":
        tokens = _round_up(self.tokens, 8 if self.tokens <= 16 else 16, per_octave=8)
        if self.extend or self.short:
            tokens = _round_up(tokens, 64, per_octave=8)
            rows = _round_up(max(self.logits, self.dense, self.sparse), 64, per_octave=4)
        else:
            rows = tokens
        return self._replace(
            tokens=tokens,
            logits=self.logits and rows,
            dense=self.dense and rows,
            sparse=self.sparse and rows,
            extend=self.extend and (8 if self.extend <= 8 else _round_up(self.extend, 64, 1)),
            short=self.short and _round_up(self.short, 1, per_octave=4),
            longest_short=self.short and _round_up(self.longest_short, 8, per_octave=1),
        )


def _round_up(size: int, least_step: int, per_octave: int) -> int:
    """Up to one of `per_octave` evenly spaced sizes between two powers of two."""
    step = max(least_step, (1 << max(size - 1, 0).bit_length()) // (2 * per_octave))
    return -(-size // step) * step


@lru_cache(maxsize=256)
def _sections(shape: Shape) -> tuple[dict[str, tuple[int, int, int, int]], int]:
    """Each section's start, lines, stride and width, and the size of them all."""
    sizes = {
        # id, source, position, slot, page table entry, page, place among the latest queries
        "tokens": (7, shape.tokens),
        # row, the slot that keeps a draft's logits, the slot to check against, the
        # by, then Draws
        "logits": (11, shape.logits),
        # first row, count, request slot, cached length, kept blocks, last row
        **{group: (6, getattr(shape, group)) for group in ("dense", "sparse", "extend", "short")},
    }
    sections, start = {}, 0
    for name, (lines, width) in sizes.items():
        stride = -(-width // ALIGNMENT) * ALIGNMENT
        sections[name] = (start, lines, stride, width)
        start += lines * stride
    return sections, start


def packed_size(shape: Shape) -> int:
    return _sections(shape)[1]


def split_sections(buffer: Array, shape: Shape) -> dict[str, Array]:
    """Views of the host's or the device's buffer."""
    return {
        name: buffer[start : start + lines * stride].reshape(lines, stride)[:, :width]
        for name, (start, lines, stride, width) in _sections(shape)[0].items()
    }


class RequestSlots:
    """What the host remembers of each request slot from one plan to the next."""

    def __init__(
        self, request_slots: int, width: int, page_size: int, most_drafts: int, window: int
    ) -> None:
        self.page_size = page_size
        self.most_drafts = most_drafts
        self.window = window  # of the latest queries, which eviction keeps; 0 without it
        self.pages = np.zeros((request_slots + 1, width), np.int32)
        self.draws = np.zeros(
            (request_slots + 1, 7), np.int32
        )  # the request slot to steer by, and the Draw
        self.wishes = np.zeros(request_slots + 1, np.int32)
        self.sample_rows = np.zeros(
            request_slots + 1, np.int32
        )  # in the last step that sampled for it

    def update(self, plan: Plan) -> None:
        for request_slot, draw, logit_rules, logprobs, *_ in plan.admitted:
            words = struct.pack("=ifffiQ", request_slot if logit_rules else SCRATCH_SLOT, *draw)
            self.draws[request_slot] = np.frombuffer(words, np.int32)
            self.wishes[request_slot] = LOGPROBS * (logprobs is not None) | TOP_LOGPROBS * bool(
                logprobs
            )
            if logit_rules:
                self.wishes[request_slot] |= PROCESSED | GUIDED * logit_rules.is_guided
        if plan.new_pages:
            request_slots, indices, pages = zip(*plan.new_pages, strict=True)
            self.pages[request_slots, indices] = pages


class Packer:
    def __init__(self, plan: Plan, known: RequestSlots) -> None:
        self._known = known
        flat = np.fromiter(chain.from_iterable(plan.spans), np.int32)
        columns = flat.reshape(-1, len(Span._fields)).T
        request_slots, starts, lengths, reads, kept, samples, drafts, self._evicted = columns
        self._tokens = plan.tokens
        stops, before = lengths.cumsum(), starts - self._evicted
        self._spans = np.stack(
            [stops - lengths, lengths, request_slots, before + lengths, kept, stops - 1]
        )
        is_full, is_single = reads == Read.FULL, lengths == 1
        is_short = ~is_single & (lengths <= SHORT_PASS_TOKENS) & (before >= SHORT_PASS_PREFIX)
        self._checks, self._drafts = drafts * is_full, drafts * ~is_full
        self._logits = samples + self._checks  # of each span's last rows
        is_short |= self._checks > 0  # `extend` gives the last layer's output for one row only
        self._groups = {
            "dense": (is_full & is_single).nonzero()[0],
            "sparse": (~is_full).nonzero()[0],
            "extend": (~is_single & ~is_short).nonzero()[0],
            "short": is_short.nonzero()[0],
        }
        wishes = int(np.bitwise_or.reduce(known.wishes[request_slots] * samples))
        self.is_guided = bool(wishes & GUIDED)
        self.shape = Shape(
            tokens=len(plan.tokens),
            logits=int(self._logits.sum()),
            longest_short=int(lengths[is_short].max(initial=0)),
            checks_drafts=bool(self._checks.any()),
            processes_logits=bool(wishes & PROCESSED),
            logprobs=bool(wishes & LOGPROBS),
            top_count=bool(wishes & TOP_LOGPROBS),
            **{name: len(members) for name, members in self._groups.items()},
        )

    @property
    def extend_spans(self) -> Ints:
        """[4, B]: first row, count, request slot and cached length."""
        return self._spans[:4, self._groups["extend"]]

    def span(self, index: int) -> Ints:
        """[4], as in `extend_spans`."""
        return self._spans[:4, index]

    def write(self, buffer: Ints, shape: Shape, sampled_at: int) -> None:
        """Fill `buffer` for a shape at least as large as ours.

        A token's source is the place in the device's buffer that holds its id: its own, or else
        one among the last step's samples, which are kept there from `sampled_at` on.
        """
        buffer[: packed_size(shape)] = 0
        known, sections = self._known, split_sections(buffer, shape)
        first_rows, lengths, request_slots, kv_lens, _, last_rows = self._spans
        ends = kv_lens + self._evicted

        rows, owners = np.arange(len(self._tokens)), request_slots.repeat(lengths)
        ids, sources, positions, slots, entries, pages, places = sections["tokens"][:, : len(rows)]
        ids[:] = self._tokens
        sources[:] = np.where(ids == PENDING, sampled_at + known.sample_rows[owners], rows)
        positions[:] = rows + (ends - lengths - first_rows).repeat(lengths)
        stored = positions - self._evicted.repeat(lengths)
        entries[:] = owners * known.pages.shape[1] + stored // known.page_size
        pages[:] = known.pages.take(entries)
        slots[:] = pages * known.page_size + stored % known.page_size
        if window := known.window:
            is_latest = last_rows.repeat(lengths) - rows < window
            places[:] = is_latest * (owners * window + positions % window)

        stops, spans = self._logits.cumsum(), np.arange(len(request_slots)).repeat(self._logits)
        behind = stops[spans] - 1 - np.arange(len(spans))  # rows before its span's last
        logit_rows, kept_in, checked_with, *draws, drawn_at = sections["logits"][:, : len(spans)]
        logit_rows[:] = last_rows[spans] - behind
        drawn_at[:] = ends[spans] - behind
        for line, values in zip(draws, known.draws[request_slots[spans]].T, strict=True):
            line[:] = values
        if known.most_drafts:
            # A request slot's draft n has the slot `before + n`. Slot 0 is scratch.
            before, drafts = (request_slots[spans] - 1) * known.most_drafts, self._drafts[spans]
            kept_in[:] = np.where(drafts, before + drafts, 0)
            checked_with[:] = np.where(behind, before + self._checks[spans] + 1 - behind, 0)
        sampling = self._logits > 0
        known.sample_rows[request_slots[sampling]] = stops[sampling] - 1

        for name, members in self._groups.items():
            sections[name][:, : len(members)] = self._spans[:, members]
