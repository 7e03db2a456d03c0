"""A step, as plain data: all that the runner is told."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

# Stands for the token that the request slot sampled last, which may not have reached the host yet.
PENDING = -1
# Padding rows write to these, so they are never handed out.
SCRATCH_PAGE = 0
SCRATCH_SLOT = 0


class Read(IntEnum):
    FULL = 0
    SPARSE = 1


class Span(NamedTuple):
    """Consecutive tokens of one sequence that a step feeds to the model."""

    slot: int  # the sequence's request slot: its row in the runner's tables
    start: int
    length: int
    read: Read
    kept_blocks: int  # of a sparse read
    samples: bool  # the next token is drawn from the last one's logits
    # Sparse: the number of the draft that it samples, from 1. Full: its last tokens that are drafts
    # to check, each of which gets a verdict before the sample. Else 0.
    drafts: int = 0
    evicted: int = 0  # earlier tokens that the full layers no longer hold

    @property
    def checks(self) -> int:
        return self.drafts if self.read is Read.FULL else 0


class Draw(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: int = 0  # 64 bits


class LogitRules(NamedTuple):
    """What changes a sequence's logits before each draw."""

    penalties: tuple[float, float, float]  # repetition, presence and frequency
    biases: dict[int, float]
    end_tokens: list[int]
    earliest_end: int  # the first position that may hold one of them
    is_guided: bool  # before each draw, the host says which tokens are allowed


class Admission(NamedTuple):
    """A sequence takes a request slot."""

    slot: int
    draw: Draw
    logit_rules: LogitRules | None
    logprobs: int | None  # top logprobs to report beside each token's logprob
    tokens: list[int]  # all that it has so far
    prompt: int
    adapter: int


@dataclass(slots=True)
class Plan:
    spans: list[Span] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of all spans, in order
    # Prompt logprobs: a place in `tokens`, and the token that follows it in the prompt.
    scored: list[tuple[int, int]] = field(default_factory=list)
    scores_top: int = 0  # the most top logprobs that one of them wants
    states: list[tuple[int, int]] = field(default_factory=list)  # that each span reads and writes
    # A place in `spans`, and how many of that span's first tokens are prefilled sparsely.
    sparse_prefills: list[tuple[int, int]] = field(default_factory=list)
    is_replayable: bool = True  # its device work depends on its shape alone
    # To be done before the spans:
    admitted: list[Admission] = field(default_factory=list)
    # A group, a request slot and all its pages; then a group, a request slot, an index and a page.
    page_tables: list[tuple[int, int, list[int]]] = field(default_factory=list)
    new_pages: list[tuple[int, int, int, int]] = field(default_factory=list)
    state_pages: list[tuple[int, list[int]]] = field(default_factory=list)  # a state, and its pages
    # A request slot, and the tokens of its last check of drafts that its state must take in.
    accepted: list[tuple[int, int]] = field(default_factory=list)
    chores: list[object] = field(default_factory=list)  # from a mode's policy, for its back end
