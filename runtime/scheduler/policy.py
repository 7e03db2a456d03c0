"""A policy says what a sequence computes next, and how that reads the cache.

Prefill, recomputation after preemption, rectification and the check of drafts are one operation: a
full-attention span from `exact`. The frontier that it must reach depends only on the sequence's own
lengths, so output does not depend on batch mates, chunking or preemption.
"""

from collections.abc import Iterable

from .plan import Plan, Read, Span
from .sequence import Sequence
from .tally import Tally


class Policy:
    """Dense decoding. Every job has a policy of its own."""

    period = 0  # steps between shared ticks of periodic work; 0 if there is none
    most_drafts = 0

    def adopt(self, sequence: Sequence) -> None:
        """Called once, when the sequence arrives."""

    def adapt(self, running: Iterable[Sequence], tally: Tally) -> None:
        """Called before each step."""

    def frontier(self, sequence: Sequence) -> int:
        """How many tokens must be exact before the sequence may sample again."""
        return sequence.known

    def next_span(self, sequence: Sequence, slot: int, budget: int) -> Span:
        """At most `budget` tokens, unless it checks drafts: that span cannot be cut."""
        return full_span(sequence, slot, sequence.known, budget)

    def note(self, sequence: Sequence, span: Span, plan: Plan) -> None:
        """Called for each span that joins a plan."""


def full_span(sequence: Sequence, slot: int, frontier: int, budget: int) -> Span:
    start = sequence.exact
    length = min(frontier - start, budget)
    return Span(slot, start, length, Read.FULL, 0, start + length == sequence.known)
