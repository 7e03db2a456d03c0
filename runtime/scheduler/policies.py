"""A policy says what a sequence computes next, and how that reads the cache.

Prefill, recomputation after preemption, rectification and the check of drafts are one operation: a
full-attention span from `exact`. The frontier that it must reach depends only on the sequence's own
lengths, so output does not depend on batch mates, chunking or preemption. The one exception is an
adaptive draft length, which changes the tokens that are drawn but not their distribution.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from fractions import Fraction

from ..config.settings import Sparsity
from ..modes.lossless.drafting import MOST_DRAFTS, Acceptance, Load, StepCosts, best_length
from .plan import Read, Span
from .sequence import Sequence
from .tally import Tally


class Policy(ABC):
    period = 0  # steps between shared ticks of periodic work; 0 if there is none
    block_size = 1
    most_drafts = 0

    def adapt(self, running: Iterable[Sequence], tally: Tally) -> None:  # noqa: B027
        """Called before each step. Every job has its own shallow copy of the policy."""

    @abstractmethod
    def frontier(self, sequence: Sequence) -> int:
        """How many tokens must be exact before the sequence may sample again."""

    @abstractmethod
    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        """At most `budget` tokens, unless it checks drafts: that span cannot be cut."""


def _full_span(sequence: Sequence, request_slot: int, frontier: int, budget: int) -> Span:
    start = sequence.exact
    length = min(frontier - start, budget)
    return Span(request_slot, start, length, Read.FULL, 0, start + length == sequence.known)


class Dense(Policy):
    def frontier(self, sequence: Sequence) -> int:
        return sequence.known

    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        return _full_span(sequence, request_slot, sequence.known, budget)


class Bounded(Dense):
    """Full attention to what eviction has left, up to the end of the sequence's last chunk."""

    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        start, ranges = sequence.computed, sequence.ranges
        assert ranges, "this policy comes with the scheduler that keeps a budget"
        end = min(sequence.known, ranges.seen, start + budget)
        return Span(
            request_slot, start, end - start, Read.FULL, 0, end == sequence.known, 0, ranges.evicted
        )


class _Sparse(Policy):
    def __init__(self, sparsity: Sparsity) -> None:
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

    def _sparse_span(self, sequence: Sequence, request_slot: int, draft: int = 0) -> Span:
        start = sequence.computed
        kept = self.kept_blocks(start // self.block_size + 1)
        return Span(request_slot, start, 1, Read.SPARSE, kept, start + 1 == sequence.known, draft)


class Rectified(_Sparse):
    """Sparse decoding whose last `period` inputs are fed again, densely, every `period` tokens."""

    def __init__(self, sparsity: Sparsity) -> None:
        super().__init__(sparsity)
        self.period = sparsity.rectify_every

    def frontier(self, sequence: Sequence) -> int:
        known, prompt = sequence.known, sequence.prompt
        if known <= self._first_sparse or known == prompt:
            return known
        rectified = known - 1 - (known - 1 - prompt) % self.period if self.period else prompt
        return max(self._first_sparse, rectified)

    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        frontier = self.frontier(sequence)
        if sequence.exact < frontier:
            return _full_span(sequence, request_slot, frontier, budget)
        # After preemption this replays the tail as it was first read, and samples nothing.
        return self._sparse_span(sequence, request_slot)


class Lossless(_Sparse):
    """Rounds of sparse drafts, each ended by a dense pass that keeps a run of them."""

    def __init__(self, sparsity: Sparsity, costs: StepCosts, step_tokens: int) -> None:
        super().__init__(sparsity)
        self._length = sparsity.draft_tokens
        self._is_adaptive = self._length == 0
        self.most_drafts = self._length or min(MOST_DRAFTS, step_tokens - 1)
        self._costs = costs
        self._acceptance = Acceptance()
        self._seen = (0, 0)  # the tally's accepted and judged drafts

    def adapt(self, running: Iterable[Sequence], tally: Tally) -> None:
        if self._is_adaptive:
            accepted, judged = tally.accepted_drafts, tally.judged_drafts
            news = accepted - self._seen[0], judged - self._seen[1]
            self._acceptance, self._seen = self._acceptance.after_step(*news), (accepted, judged)
            load, rate = self._load(running), self._acceptance.rate
            self._length = best_length(self._costs, load, rate, self.most_drafts) if load else 0
        self.period = self._length + 1  # a round's drafts, and the wait for its verdicts

    def frontier(self, sequence: Sequence) -> int:
        is_dense = not (sequence.drafted or self._drafts_for(sequence))
        return sequence.known if is_dense else sequence.confirmed - 1

    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        frontier, drafted = self.frontier(sequence), sequence.drafted
        if sequence.exact < frontier:
            return _full_span(sequence, request_slot, frontier, budget)
        if drafted < self._drafts_for(sequence):
            return self._sparse_span(sequence, request_slot, drafted + 1)
        return Span(request_slot, frontier, drafted + 1, Read.FULL, 0, True, drafted)

    def _drafts_for(self, sequence: Sequence) -> int:
        confirmed = sequence.confirmed
        if confirmed <= self._first_sparse or confirmed == sequence.prompt:
            return 0
        if sequence.logit_rules:  # its tables could not be rolled back past a rejected draft
            return 0
        return min(self._length, sequence.limit - confirmed - 1)  # the check adds a token

    def _load(self, running: Iterable[Sequence]) -> Load | None:
        rows = [(sequence.confirmed, sequence.logit_rules) for sequence in running]
        drafting = [
            size for size, logit_rules in rows if size > self._first_sparse and not logit_rules
        ]
        if not drafting:
            return None
        mean_blocks = sum(drafting) // len(drafting) // self.block_size
        kept = self.kept_blocks(mean_blocks) * self.block_size * len(drafting)
        return Load(drafting, kept, sum(size for size, _ in rows) - sum(drafting))
