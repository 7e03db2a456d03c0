"""Lays a plan out as one array of integers, so that a step costs one copy to the device."""

import struct
from itertools import chain

import numpy as np

from ..scheduler.plan import PENDING, SCRATCH_SLOT, Plan, Read, Span
from .cache import KVCache
from .shape import (
    Columns,
    Ints,
    LogitColumns,
    Shape,
    SpanColumns,
    TokenColumns,
    WriteColumns,
    packed_size,
)

# A span of at most this many tokens, behind at least this many, is too narrow to fill the card
# unless its cache is split.
SHORT_PASS_TOKENS = 128
SHORT_PASS_PREFIX = 1024
# What a request asks of a step beyond a plain draw, as bits.
PROCESSED, GUIDED, LOGPROBS = 1, 2, 4
SAMPLING = struct.Struct("=ifffiQ")  # the columns of LogitColumns from `rule_slots` on


class RequestTable:
    """What the host remembers of each request slot from one plan to the next."""

    def __init__(self, cache: KVCache, most_drafts: int) -> None:
        self.most_drafts = most_drafts
        self.page_sizes = np.array([[group.page_size] for group in cache.groups], np.int32)
        # Each lane's group, its turn among that group's lanes, and their number.
        self._lanes = [
            (group.number, turn, len(group.lanes))
            for group in cache.groups
            for turn in range(len(group.lanes))
        ]
        self.is_full = np.array([[group.window is None] for group in cache.groups])
        self.pages = np.zeros(cache.tables.shape, np.int32)  # [groups, slots, W]
        slots = self.pages.shape[1]
        self.sampling = np.zeros((slots, SAMPLING.size // 4), np.int32)
        self.wishes = np.zeros(slots, np.int32)
        self.top_logprobs = np.zeros(slots, np.int32)
        self.adapters = np.zeros(slots, np.int32)
        self.sample_rows = np.zeros(slots, np.int32)  # in the last step that sampled for it

    def update(self, plan: Plan) -> None:
        for slot, draw, rules, logprobs, *_, adapter in plan.admitted:
            words = SAMPLING.pack(slot if rules else SCRATCH_SLOT, *draw)
            self.sampling[slot] = np.frombuffer(words, np.int32)
            self.wishes[slot] = LOGPROBS * (logprobs is not None)
            self.top_logprobs[slot], self.adapters[slot] = logprobs or 0, adapter
            if rules:
                self.wishes[slot] |= PROCESSED | GUIDED * rules.is_guided
        for lane, slot, pages in plan.page_tables:
            group, turn, lanes = self._lanes[lane]
            self.pages[group, slot, turn : len(pages) * lanes : lanes] = pages
        for lane, slot, index, page in plan.new_pages:
            group, turn, lanes = self._lanes[lane]
            self.pages[group, slot, index * lanes + turn] = page


class Packer:
    def __init__(self, plan: Plan, requests: RequestTable) -> None:
        self.plan, self.requests = plan, requests
        flat = np.fromiter(chain.from_iterable(plan.spans), np.int32)
        columns = dict(zip(Span._fields, flat.reshape(-1, len(Span._fields)).T, strict=True))
        slots, lengths, drafts = columns["slot"], columns["length"], columns["drafts"]
        stops, ends = lengths.cumsum(dtype=np.int32), columns["start"] + lengths
        entries, kept = ends - columns["evicted"], columns["kept_blocks"]
        self._lines = np.stack([stops - lengths, lengths, slots, entries, ends, kept, stops - 1])
        self.spans: SpanColumns[Ints] = SpanColumns(*self._lines)

        is_full, is_single = columns["read"] == Read.FULL, lengths == 1
        self._checks, self._drafts = drafts * is_full, drafts * ~is_full
        self._logits = columns["samples"] + self._checks  # of each span's last rows
        is_short = (lengths <= SHORT_PASS_TOKENS) & (entries - lengths >= SHORT_PASS_PREFIX)
        # `extend` gives the last layer's output for one row only, and a check needs them all.
        is_short = is_short & ~is_single | (self._checks > 0)
        if plan.sparse_prefills:
            is_short[[span for span, _ in plan.sparse_prefills]] = False
        self._members = {
            "dense": (is_full & is_single).nonzero()[0],
            "sparse": (~is_full).nonzero()[0],
            "extend": (~is_single & ~is_short).nonzero()[0],
            "short": is_short.nonzero()[0],
        }
        wishes = int(np.bitwise_or.reduce(requests.wishes[slots] * columns["samples"]))
        self.is_guided = bool(wishes & GUIDED)
        self.shape = Shape(
            tokens=len(plan.tokens),
            logits=int(self._logits.sum()),
            longest_short=int(lengths[is_short].max(initial=0)),
            checks_drafts=bool(self._checks.any()),
            processes_logits=bool(wishes & PROCESSED),
            logprobs=bool(wishes & LOGPROBS),
            top_logprobs=int((requests.top_logprobs[slots] * columns["samples"]).max()),
            **{kind: len(members) for kind, members in self._members.items()},
        )

    def spans_of(self, kind: str) -> SpanColumns[Ints]:
        return SpanColumns(*self._lines[:, self._members[kind]])

    def write(self, buffer: Ints, shape: Shape, sampled_at: int) -> None:
        """Fill `buffer` for a shape at least as large as ours.

        sampled_at: where the device's buffer keeps the last step's samples
        """
        groups = len(self.requests.pages)
        buffer[: packed_size(shape, groups)] = 0
        columns, count = Columns(buffer, shape, groups), self.shape.tokens
        tokens = TokenColumns(*(column[:count] for column in columns.tokens))
        self._write_tokens(tokens, sampled_at)
        self._write_places(tokens, WriteColumns(*(column[:, :count] for column in columns.writes)))
        self._write_logits(columns.logits[:, : self.shape.logits])
        for kind, members in self._members.items():
            columns.spans[kind][:, : len(members)] = self._lines[:, members]

    def _write_tokens(self, out: TokenColumns[Ints], sampled_at: int) -> None:
        spans, rows = self.spans, np.arange(self.shape.tokens)
        out.ids[:] = self.plan.tokens
        out.request_slots[:] = spans.request_slots.repeat(spans.counts)
        out.positions[:] = rows + (spans.ends - 1 - spans.last_rows).repeat(spans.counts)
        out.adapters[:] = self.requests.adapters[out.request_slots]
        samples = sampled_at + self.requests.sample_rows[out.request_slots]
        out.sources[:] = np.where(out.ids == PENDING, samples, rows)

    def _write_places(self, tokens: TokenColumns[Ints], out: WriteColumns[Ints]) -> None:
        requests, spans = self.requests, self.spans
        groups, slots, width = requests.pages.shape
        evicted = (spans.ends - spans.entries).repeat(spans.counts) * requests.is_full
        indices, places = np.divmod(tokens.positions - evicted, requests.page_sizes)
        lines = np.arange(groups)[:, None] * slots + tokens.request_slots
        out.entries[:] = lines * width + indices
        out.pages[:] = requests.pages.take(out.entries)
        out.slots[:] = out.pages * requests.page_sizes + places

    def _write_logits(self, lines: Ints) -> None:
        requests, spans, out = self.requests, self.spans, LogitColumns(*lines)
        stops, owners = self._logits.cumsum(), np.arange(len(spans.counts)).repeat(self._logits)
        behind = stops[owners] - 1 - np.arange(len(owners))  # rows before its span's last
        slots = spans.request_slots[owners]
        out.rows[:] = spans.last_rows[owners] - behind
        out.positions[:] = spans.ends[owners] - behind
        lines[LogitColumns._fields.index("rule_slots") :] = requests.sampling[slots].T
        if requests.most_drafts:
            # A request's draft n is kept at `before + n`.
            before, drafts = (slots - 1) * requests.most_drafts, self._drafts[owners]
            out.kept_in[:] = np.where(drafts, before + drafts, 0)
            out.checked_with[:] = np.where(behind, before + self._checks[owners] + 1 - behind, 0)
        samples = self._logits > 0
        requests.sample_rows[spans.request_slots[samples]] = stops[samples] - 1
