"""How many tokens to draft before a dense pass checks them, if any.

Time is counted in bytes of memory traffic and is never measured, so that a rerun of a job drafts
the same lengths and draws the same tokens.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

MOST_DRAFTS = 7  # with the token before them, they fill a pass of 8
LEAST_GAIN = 1.1  # the costs are rough, so a close call goes to dense decoding
# Acceptance is taken to be this until there is evidence, which fades with every step. So a job
# that has stopped drafting tries again some hundred steps later.
PRIOR_ACCEPTANCE, PRIOR_WEIGHT, FADING = 0.92, 8, 0.995


@dataclass(frozen=True)
class StepCosts:
    """In bytes."""

    weights: float  # and all else that any step pays
    selection: float  # what a sparse step pays on top, at any context
    cached_token: float  # reading one token in every layer that has no window
    scored_token: float  # scoring one from its summaries
    free_tokens: float  # a step of more tokens is bound by arithmetic, not by reading the weights
    free_queries: float  # and so is attention, with more tokens of one row
    state: float = 0  # reading and writing one row's recurrent state


class Load(NamedTuple):
    """The running rows, in tokens of cache."""

    drafting: Collection[int]  # the context of each row that is long enough to draft
    kept: int  # what a sparse step reads of those
    others: int  # the contexts of the rest


@dataclass(frozen=True)
class Acceptance:
    accepted: float = 0.0
    judged: float = 0.0  # drafts past a rejection tell nothing

    @property
    def rate(self) -> float:
        return (self.accepted + PRIOR_ACCEPTANCE * PRIOR_WEIGHT) / (self.judged + PRIOR_WEIGHT)

    def after_step(self, accepted: int, judged: int) -> "Acceptance":
        return Acceptance(self.accepted * FADING + accepted, self.judged * FADING + judged)


def tokens_per_round(acceptance: float, drafts: int) -> float:
    return sum(acceptance**run for run in range(drafts + 1))


def best_length(costs: StepCosts, load: Load, acceptance: float, most: int) -> int:
    """The number of drafts at which the long rows advance fastest; 0 for dense decoding."""
    rows, cached = len(load.drafting), sum(load.drafting)
    others = load.others * costs.cached_token

    def full_pass(tokens: int) -> float:
        weights = costs.weights * max(1, rows * tokens / costs.free_tokens)
        weights += rows * costs.state * (1 if tokens == 1 else 1.5)  # a check reads it twice
        return weights + others + cached * costs.cached_token * max(1, tokens / costs.free_queries)

    dense = full_pass(1)
    draft = dense + costs.selection + cached * costs.scored_token
    draft -= (cached - load.kept) * costs.cached_token
    wait = costs.weights + others if others else 0  # the rest take a step while verdicts come back

    def per_token(drafts: int) -> float:
        cost = drafts * draft + full_pass(drafts + 1) + wait
        return cost / tokens_per_round(acceptance, drafts)

    best = min(range(1, most + 1), key=per_token, default=0)
    return best if best and per_token(best) * LEAST_GAIN < dense else 0
