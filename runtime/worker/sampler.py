"""The end of a step: from final states to tokens and logprobs."""

from functools import cached_property

import torch
from torch import Tensor

from ...kernels.layout import Drafts, Draws
from ...models.model import Model
from ..config.settings import MOST_TOP_LOGPROBS
from .logits_processor import LogitsProcessor
from .shape import LogitColumns, Shape

# Float32 copies of logits are made for this many rows at a time, which bounds their memory.
WIDE_ROWS = 128


class Sampler:
    """A report is [1 + 2 * MOST_TOP_LOGPROBS] float32: a logprob, then top ones with their ids."""

    def __init__(self, model: Model, max_seqs: int, most_drafts: int, most_rows: int) -> None:
        self._decoder, self._vocabulary = model.decoder, model.vocabulary
        self._max_seqs, self._keeps_drafts = max_seqs, most_drafts > 0
        self._draft_logits = model.decoder.empty(
            max_seqs * most_drafts + 1, model.config.vocabulary
        )
        self.reports = model.decoder.empty(most_rows, 1 + 2 * MOST_TOP_LOGPROBS).float().zero_()

    @cached_property
    def processor(self) -> LogitsProcessor:
        """Its tables are large, so they are made when the first row with rules is admitted."""
        return LogitsProcessor(self._max_seqs, self._vocabulary, self._decoder.device)

    def sample(
        self,
        shape: Shape,
        states: Tensor,
        columns: LogitColumns[Tensor],
        following: Tensor | None,
        out: Tensor,
    ) -> None:
        """Draw tokens into out [R], and fill `reports` if the shape asks for logprobs.

        following: [R], the token that was fed after each row, if drafts are checked
        """
        kernels, logits = self._decoder.kernels, self._decoder.logits(states)
        if shape.sparse and self._keeps_drafts:
            self._draft_logits[columns.kept_in] = logits
        size = WIDE_ROWS if shape.processes_logits else len(logits)
        for start in range(0, len(logits), size):
            rows = slice(start, min(start + size, len(logits)))
            own = LogitColumns(*(column[rows] for column in columns))
            draws = _draws(own)
            raw = processed = logits[rows, : self._vocabulary]
            if shape.processes_logits:
                tables = self.processor.tables
                processed = kernels.process_logits(raw, own.rule_slots, own.positions, tables)
            tokens = kernels.sample(processed, draws)
            if following is not None:
                kept = self._draft_logits[:, : self._vocabulary]
                drafts = Drafts(following[rows], own.checked_with, kept)
                kernels.verify(processed, draws, drafts, tokens)
            if shape.processes_logits:
                self.processor.count(own.rule_slots, tokens)
            if shape.logprobs:
                kernels.report_logprobs(raw, tokens, shape.top_logprobs, self.reports[rows])
            out[rows] = tokens

    def score(self, states: Tensor, targets: Tensor, top: int) -> Tensor:
        """Reports on targets [N], each of which follows a row of states [N, hidden]."""
        reports = self.reports.new_zeros(len(states), self.reports.shape[1])
        chunks = (tensor.split(WIDE_ROWS) for tensor in (states, targets, reports))
        for own_states, own_targets, own_reports in zip(*chunks, strict=True):
            logits = self._decoder.logits(own_states)[:, : self._vocabulary]
            self._decoder.kernels.report_logprobs(logits, own_targets, top, own_reports)
        return reports


def _draws(columns: LogitColumns[Tensor]) -> Draws:
    return Draws(
        temperatures=columns.temperatures.view(torch.float32),
        top_ps=columns.top_ps.view(torch.float32),
        min_ps=columns.min_ps.view(torch.float32),
        top_ks=columns.top_ks,
        seeds_low=columns.seeds_low,
        seeds_high=columns.seeds_high,
        positions=columns.positions,
    )
