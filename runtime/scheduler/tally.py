"""Counts of planned work, from which the stats are made."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from .plan import Read, Span
from .sequence import Sequence


class _Layers(NamedTuple):
    full: int
    windows: list[tuple[int, int]]  # each size, and the layers that have it

    @classmethod
    def of(cls, counts: Counter[int | None]) -> Self:
        return cls(counts[None], [(window, count) for window, count in counts.items() if window])

    def reads(self, start: int, length: int) -> int:
        """Of a span with full attention."""
        reads = (start + length) * self.full
        for window, layers in self.windows:
            reads += min(start + length, window + length - 1) * layers
        return reads


class Tally:
    """Reads are counted in tokens of cache, summed over layers."""

    def __init__(
        self,
        windows: Iterable[int | None],
        block_size: int = 1,
        summary_share: float = 0.0,
        borrowing: Iterable[int | None] = (),
    ) -> None:
        """windows:       each layer's, or a Counter in which larger entries weigh more
        summary_share: a full layer's summaries over its entries
        borrowing:     likewise, of those among them that read another layer's cache
        """
        layers = Counter(windows)
        self._layers, self._writers = _Layers.of(layers), _Layers.of(layers - Counter(borrowing))
        self._block_size = block_size
        self._summary_share = summary_share
        self._reads = 0.0
        self.dense_reads = 0  # what dense decoding would have read
        self.prefill_pairs = 0  # of a query and a key, in one full layer and head of dense prefill
        self._skipped_pairs = 0.0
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

    @property
    def prefill_read_fraction(self) -> float:
        return 1 - self._skipped_pairs / self.prefill_pairs if self.prefill_pairs else 1.0

    def count(self, sequence: Sequence, span: Span) -> None:
        """Call before the span is applied. Prefill and recomputation are not decoding."""
        layers = self._layers if span.samples else self._writers  # the others serve only logits
        reads = layers.reads(span.start, span.length)
        self.passes += span.samples
        if (held := span.start + span.length - span.evicted) > self.peak_row_tokens:
            self.peak_row_tokens = held
        if span.start < sequence.prompt:
            end = min(span.start + span.length, sequence.prompt)
            self.prefill_pairs += (end - span.start) * (span.start + end + 1) // 2
        if span.start < sequence.computed:
            self.rectifications += not span.drafts
            self._reads += reads
            if span.samples and not span.drafts:
                self.dense_reads += layers.reads(span.start + span.length - 1, 1)
        elif span.samples and sequence.known > sequence.prompt:
            self._reads += reads
            self.dense_reads += 0 if span.drafts else reads
            if span.evicted:
                self.sparse_tokens += 1
                self._reads -= span.evicted * layers.full
            elif span.read is Read.SPARSE:
                summarized = span.start // self._block_size
                skipped = summarized + 1 - span.kept_blocks
                self.sparse_tokens += 1
                self.blocks_skipped += skipped
                saved = skipped - summarized * self._summary_share
                self._reads -= saved * self._block_size * layers.full

    def count_sparse_prefill(self, pairs: int, skipped_blocks: int, blocks: int) -> None:
        """Only the device knows how many blocks a step skipped."""
        self._skipped_pairs += pairs * skipped_blocks / max(blocks, 1)

    def count_round(self, check: Span, accepted: int) -> None:
        self.rounds += 1
        self.accepted_drafts += accepted
        self.judged_drafts += min(accepted + 1, check.drafts)
        self.dense_reads += (accepted + 1) * self._layers.reads(check.start + accepted // 2, 1)

    def count_eviction(self, entries: int, survivors: int) -> None:
        """Each layer reads all keys twice, and then the survivors' keys and values are moved."""
        self.evictions += 1
        self._reads += entries * self._layers.full + survivors * self._writers.full
