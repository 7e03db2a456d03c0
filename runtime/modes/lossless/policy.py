"""Rounds of sparse drafts, each ended by a dense pass that keeps a run of them.

An adaptive draft length depends on the batch. It changes the tokens that are drawn, but not their
distribution.
"""

from collections.abc import Iterable

from ...config.settings import Sparsity
from ...scheduler.plan import Read, Span
from ...scheduler.policy import full_span
from ...scheduler.sequence import Sequence
from ...scheduler.tally import Tally
from ..sparse.policy import SparsePolicy
from .drafting import Acceptance, Load, StepCosts, best_length


class Lossless(SparsePolicy):
    def __init__(self, sparsity: Sparsity, costs: StepCosts, most_drafts: int) -> None:
        super().__init__(sparsity)
        self._length = sparsity.draft_tokens
        self._is_adaptive = self._length == 0
        self.most_drafts = most_drafts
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

    def next_span(self, sequence: Sequence, slot: int, budget: int) -> Span:
        frontier, drafted = self.frontier(sequence), sequence.drafted
        if sequence.exact < frontier:
            return full_span(sequence, slot, frontier, budget)
        if drafted < self._drafts_for(sequence):
            return self._sparse_span(sequence, slot, drafted + 1)
        return Span(slot, frontier, drafted + 1, Read.FULL, 0, True, drafted)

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
