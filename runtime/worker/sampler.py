"""The end of a step: from final states to tokens and logprobs."""

from functools import cached_property

import torch
from torch import Tensor

from ...kernels.layout import Drafts, Draws
from ...models.model import Model
from ..config.settings import MOST_TOP_LOGPROBS
from .logits_processor import LogitsProcessor
from .packing import Shape

# Float32 copies of logits are made for this many rows at a time, which bounds their memory.
WIDE_ROWS = 128
# For a token that the model rules out. JSON has no infinity; OpenAI's API uses this too.
LEAST_LOGPROB = -9999.0


class Sampler:
    """A report is [1 + 2 * MOST_TOP_LOGPROBS] float32: a logprob, the top ones, and their ids."""

    def __init__(self, model: Model, request_slots: int, most_drafts: int, most_rows: int) -> None:
        self._decoder, self._vocabulary = model.decoder, model.vocabulary
        self._request_slots, self._keeps_drafts = request_slots, most_drafts > 0
        embedding = model.decoder.embedding  # for its dtype and device
        self._draft_logits = embedding.new_empty(
            request_slots * most_drafts + 1, model.config.vocabulary
        )
        self.reports = embedding.new_zeros(
            most_rows, 1 + 2 * MOST_TOP_LOGPROBS, dtype=torch.float32
        )

    @cached_property
    def processor(self) -> LogitsProcessor:
        """Its tables are large, so they are made when the first row with rules is admitted."""
        return LogitsProcessor(self._request_slots, self._vocabulary, self._decoder.device)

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
        size = WIDE_ROWS if shape.processes_logits or shape.logprobs else len(logits)
        for start in range(0, len(logits), size):
            rows = slice(start, min(start + size, len(logits)))
            _, _, checked_with, request_slots, *words = lines[:, rows]
            draws = Draws(*(word.view(torch.float32) for word in words[:3]), *words[3:])
            raw = processed = logits[rows, : self._vocabulary]
            if shape.processes_logits:
                processed = kernels.process_logits(
                    raw, request_slots, draws.positions, self.processor.tables
                )
            tokens = kernels.sample(processed, draws)
            if following is not None:
                kept = self._draft_logits[:, : self._vocabulary]
                kernels.verify(
                    processed, draws, Drafts(following[rows], checked_with, kept), tokens
                )
            if shape.processes_logits:
                self.processor.count(request_slots, tokens)
            if shape.logprobs:
                _report(raw, tokens, shape.top_count, self.reports[rows])
            out[rows] = tokens

    def score(self, states: Tensor, targets: Tensor, with_top: bool) -> Tensor:
        """Reports on targets [N], each of which follows a row of states [N, hidden]."""
        reports = self.reports.new_zeros(len(states), self.reports.shape[1])
        chunks = (tensor.split(WIDE_ROWS) for tensor in (states, targets, reports))
        for own_states, own_targets, own_reports in zip(*chunks, strict=True):
            logits = self._decoder.logits(own_states)[:, : self._vocabulary]
            _report(logits, own_targets, with_top, own_reports)
        return reports


def _report(logits: Tensor, tokens: Tensor, with_top: bool, out: Tensor) -> None:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    known = tokens.clamp(0, logits.shape[1] - 1)  # a prompt may hold ids that are never drawn
    chosen = logprobs.gather(1, known.long()[:, None])[:, 0]
    out[:, 0] = torch.where(known == tokens, chosen, LEAST_LOGPROB)
    if with_top:
        out[:, 1:] = torch.hstack(logprobs.topk(MOST_TOP_LOGPROBS))
    out.clamp_(min=LEAST_LOGPROB)
