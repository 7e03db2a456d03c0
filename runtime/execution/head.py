"""The end of a step: from final states to tokens and logprobs."""

from functools import cached_property

import torch
from torch import Tensor

from ...kernels.layout import Drafts, Draws
from ...models.model import Model
from ..settings import MOST_RIVALS
from .packing import Shape
from .steering import Steerer

# Float32 copies of logits are made for this many rows at a time, which bounds their memory.
WIDE_ROWS = 128
# For a token that the model rules out. JSON has no infinity; OpenAI's API uses this too.
LEAST_LOGPROB = -9999.0


class Head:
    """A report is [1 + 2 * MOST_RIVALS] float32: a logprob, its rivals' logprobs, and their ids."""

    def __init__(self, model: Model, seats: int, most_drafts: int, most_rows: int) -> None:
        self._decoder, self._vocabulary = model.decoder, model.vocabulary
        self._seats, self._keeps_drafts = seats, most_drafts > 0
        embedding = model.decoder.embedding  # for its dtype and device
        self._draft_logits = embedding.new_empty(seats * most_drafts + 1, model.config.vocabulary)
        self.reports = embedding.new_zeros(most_rows, 1 + 2 * MOST_RIVALS, dtype=torch.float32)

    @cached_property
    def steerer(self) -> Steerer:
        """Its tables are large, so they are made when the first steered row is admitted."""
        return Steerer(self._seats, self._vocabulary, self._decoder.device)

    def sample(
        self, shape: Shape, states: Tensor, lines: Tensor, following: Tensor | None, out: Tensor
    ) -> None:
        """Draw tokens into out [R], and fill `reports` if the shape asks for logprobs.

        lines:     the step's packed section of logits
        following: [R], the token that was fed after each row, if drafts are checked
        """
        kernels, logits = self._decoder.kernels, self._decoder.logits(states)
        if shape.sparse and self._keeps_drafts:
            self._draft_logits[lines[1]] = logits
        size = WIDE_ROWS if shape.steers or shape.logprobs else len(logits)
        for start in range(0, len(logits), size):
            rows = slice(start, min(start + size, len(logits)))
            _, _, checked_with, seats, *words = lines[:, rows]
            draws = Draws(*(word.view(torch.float32) for word in words[:3]), *words[3:])
            raw = steered = logits[rows, : self._vocabulary]
            if shape.steers:
                steered = kernels.steer(raw, seats, draws.positions, self.steerer.tables)
            tokens = kernels.sample(steered, draws)
            if following is not None:
                kept = self._draft_logits[:, : self._vocabulary]
                kernels.verify(steered, draws, Drafts(following[rows], checked_with, kept), tokens)
            if shape.steers:
                self.steerer.count(seats, tokens)
            if shape.logprobs:
                _report(raw, tokens, shape.rivals, self.reports[rows])
            out[rows] = tokens

    def score(self, states: Tensor, targets: Tensor, with_rivals: bool) -> Tensor:
        """Reports on targets [N], each of which follows a row of states [N, hidden]."""
        reports = self.reports.new_zeros(len(states), self.reports.shape[1])
        chunks = (tensor.split(WIDE_ROWS) for tensor in (states, targets, reports))
        for own_states, own_targets, own_reports in zip(*chunks, strict=True):
            logits = self._decoder.logits(own_states)[:, : self._vocabulary]
            _report(logits, own_targets, with_rivals, own_reports)
        return reports


def _report(logits: Tensor, tokens: Tensor, with_rivals: bool, out: Tensor) -> None:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    known = tokens.clamp(0, logits.shape[1] - 1)  # a prompt may hold ids that are never drawn
    chosen = logprobs.gather(1, known.long()[:, None])[:, 0]
    out[:, 0] = torch.where(known == tokens, chosen, LEAST_LOGPROB)
    if with_rivals:
        out[:, 1:] = torch.hstack(logprobs.topk(MOST_RIVALS))
    out.clamp_(min=LEAST_LOGPROB)
