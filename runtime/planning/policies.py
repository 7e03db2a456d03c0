"""A policy says what a sequence computes next, and how that reads the cache.

Prefill, recomputation after preemption and rectification are one operation: a full-attention span
from `exact` up to the policy's frontier. The frontier depends only on the sequence's own lengths,
so output does not depend on batch mates, chunking or preemption.
"""

from fractions import Fraction
from typing import Protocol

from ..settings import Sparsity
from .plan import Read, Span
from .sequence import Sequence


class Policy(Protocol):
    period: int  # steps between shared ticks of periodic work; 0 if there is none
    block_size: int

    def frontier(self, sequence: Sequence) -> int:
        """How many tokens must be exact before the sequence may sample again."""
        ...

    def next_span(self, sequence: Sequence, seat: int, budget: int) -> Span: ...


def _full_span(sequence: Sequence, seat: int, frontier: int, budget: int) -> Span:
    start = sequence.exact
    length = min(frontier - start, budget)
    return Span(seat, start, length, Read.FULL, 0, start + length == sequence.known)


class Dense:
    period = 0
    block_size = 1

    def frontier(self, sequence: Sequence) -> int:
        return sequence.known

    def next_span(self, sequence: Sequence, seat: int, budget: int) -> Span:
        return _full_span(sequence, seat, sequence.known, budget)


class Rectified:
    """Sparse decoding whose last `period` inputs are fed again, densely, every `period` tokens."""

    def __init__(self, sparsity: Sparsity) -> None:
        self.period = sparsity.rectify_every
        self.block_size = sparsity.block_size
        self._floor = max(sparsity.min_blocks, sparsity.sink_blocks + sparsity.local_blocks)
        # As a float, 0.1 of 30 blocks would round up to 4.
        ratio = Fraction(str(sparsity.sparse_ratio))
        self._numerator, self._denominator = ratio.as_integer_ratio()
        # A step that would keep every block is a dense step, and leaves nothing to rectify.
        all_kept = max(self._floor, -(-1 // (1 - ratio)) - 1) if ratio < 1 else 2**31
        self._first_sparse = max(sparsity.sparse_from - 1, all_kept * self.block_size)

    def kept_blocks(self, blocks: int) -> int:
        share = -(-blocks * self._numerator // self._denominator)
        return max(share, min(blocks, self._floor))

    def frontier(self, sequence: Sequence) -> int:
        known, prompt = sequence.known, sequence.prompt
        if known <= self._first_sparse or known == prompt:
            return known
        rectified = known - 1 - (known - 1 - prompt) % self.period if self.period else prompt
        return max(self._first_sparse, rectified)

    def next_span(self, sequence: Sequence, seat: int, budget: int) -> Span:
        frontier = self.frontier(sequence)
        if sequence.exact < frontier:
            return _full_span(sequence, seat, frontier, budget)
        # After preemption this replays the tail as it was first read, and samples nothing.
        start = sequence.computed
        kept = self.kept_blocks(start // self.block_size + 1)
        return Span(seat, start, 1, Read.SPARSE, kept, start + 1 == sequence.known)
