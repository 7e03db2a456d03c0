"""Counts of planned work, from which the stats are made."""

from collections import Counter
from collections.abc import Iterable

from .plan import Read, Span
from .sequence import Sequence


class Tally:
    """Reads are counted in tokens of cache, summed over layers."""

    def __init__(
        self, windows: Iterable[int | None], block_size: int = 1, summary_share: float = 0.0
    ) -> None:
        """windows: each layer's; summary_share: a full layer's summaries over its entries."""
        layers = Counter(windows)
        self._full_layers = layers.pop(None, 0)
        self._windows = [(window, count) for window, count in layers.items() if window]
        self._block_size = block_size
        self._summary_share = summary_share
        self._reads = 0.0
        self.dense_reads = 0  # what dense decoding would have read
        self.cached_prompt_tokens = 0
        self.preemptions = 0
        self.rectifications = 0
        self.sparse_tokens = 0
        self.blocks_skipped = 0
        self.passes = 0  # spans that sampled
        self.rounds = 0
        self.accepted_drafts = 0
        self.judged_drafts = 0  # those and the first rejected one of each round
        self.evictions = 0
        self.compressed_prompts = 0
        self.offloaded_prompts = 0
        self.peak_row_tokens = 0
        self.peak_running_rows = 0

    @property
    def read_fraction(self) -> float:
        return self._reads / self.dense_reads if self.dense_reads else 1.0

    def count(self, sequence: Sequence, span: Span) -> None:
        """Call before the span is applied. Prefill and recomputation are not decoding."""
        reads = self._full_reads(span.start, span.length)
        self.passes += span.samples
        if (held := span.start + span.length - span.evicted) > self.peak_row_tokens:
            self.peak_row_tokens = held
        if span.start < sequence.computed:
            self.rectifications += not span.drafts
            self._reads += reads
        elif span.samples and sequence.known > sequence.prompt:
            self._reads += reads
            self.dense_reads += 0 if span.drafts else reads
            if span.evicted:
                self.sparse_tokens += 1
                self._reads -= span.evicted * self._full_layers
            elif span.read is Read.SPARSE:
                summarized = span.start // self._block_size
                skipped = summarized + 1 - span.kept_blocks
                self.sparse_tokens += 1
                self.blocks_skipped += skipped
                saved = skipped - summarized * self._summary_share
                self._reads -= saved * self._block_size * self._full_layers

    def count_round(self, check: Span, accepted: int) -> None:
        self.rounds += 1
        self.accepted_drafts += accepted
        self.judged_drafts += min(accepted + 1, check.drafts)
        self.dense_reads += (accepted + 1) * self._full_reads(check.start + accepted // 2, 1)

    def count_eviction(self, entries: int, survivors: int) -> None:
        """It reads all keys twice, and then the survivors' keys and values."""
        self.evictions += 1
        self._reads += (entries + survivors) * self._full_layers

    def _full_reads(self, start: int, length: int) -> int:
        reads = (start + length) * self._full_layers
        for window, layers in self._windows:
            reads += min(start + length, window + length - 1) * layers
        return reads
