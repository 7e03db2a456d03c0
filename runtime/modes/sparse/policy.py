"""When a sequence reads sparsely, how many blocks it keeps, and when it is rectified."""

from fractions import Fraction
from typing import NamedTuple

from ...config.settings import Sparsity
from ...scheduler.plan import Plan, Read, Span
from ...scheduler.policy import Policy, full_span
from ...scheduler.sequence import Sequence


class StaleBlocks(NamedTuple):
    """A chore: these blocks' summaries must be built before the step reads them."""

    slot: int
    blocks: range


class SparsePolicy(Policy):
    def __init__(self, sparsity: Sparsity) -> None:
        self.block_size = sparsity.block_size
        self._floor = max(sparsity.min_blocks, sparsity.sink_blocks + sparsity.local_blocks)
        # As a float, 0.1 of 30 blocks would round up to 4.
        ratio = Fraction(str(sparsity.sparse_ratio))
        self._numerator, self._denominator = ratio.as_integer_ratio()
        # A step that would keep every block is a dense step, and leaves nothing to rectify.
        all_kept = max(self._floor, -(-1 // (1 - ratio)) - 1) if ratio < 1 else 2**31
        self._first_sparse = max(sparsity.sparse_from - 1, all_kept * self.block_size)

    def adopt(self, sequence: Sequence) -> None:
        sequence.first_sparse = self._first_sparse

    def kept_blocks(self, blocks: int) -> int:
        share = -(-blocks * self._numerator // self._denominator)
        return max(share, min(blocks, self._floor))

    def note(self, sequence: Sequence, span: Span, plan: Plan) -> None:
        block = span.start // self.block_size
        if span.read is Read.FULL:
            if block < sequence.summarized:
                # One more, since the block before may share its summary with those rewritten.
                sequence.summarized = max(block - 1, 0)
        elif sequence.summarized < block:
            sequence.reads_sparsely = True
            plan.chores.append(StaleBlocks(span.slot, range(sequence.summarized, block)))
            sequence.summarized = block

    def _sparse_span(self, sequence: Sequence, slot: int, draft: int = 0) -> Span:
        start = sequence.computed
        kept = self.kept_blocks(start // self.block_size + 1)
        return Span(slot, start, 1, Read.SPARSE, kept, start + 1 == sequence.known, draft)


class Rectified(SparsePolicy):
    """Sparse decoding in which each run of `rectify_every` inputs is fed again, densely.

    With `rectify_newest`, a run's last input is fed only by that pass, which samples from it.
    """

    def __init__(self, sparsity: Sparsity) -> None:
        super().__init__(sparsity)
        self._every, self._spared = sparsity.rectify_every, int(not sparsity.rectify_newest)
        self.period = max(self._every - sparsity.rectify_newest, 0)

    def frontier(self, sequence: Sequence) -> int:
        known, prompt = sequence.known, sequence.prompt
        if known <= sequence.first_sparse or known == prompt:
            return known
        runs = (known - self._spared - prompt) // self._every if self._every else 0
        return max(sequence.first_sparse, prompt + runs * self._every)

    def next_span(self, sequence: Sequence, slot: int, budget: int) -> Span:
        frontier = self.frontier(sequence)
        if sequence.exact < frontier:
            return full_span(sequence, slot, frontier, budget)
        # After preemption this replays the tail as it was first read, and samples nothing.
        return self._sparse_span(sequence, slot)
