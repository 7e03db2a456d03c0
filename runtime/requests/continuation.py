"""One sample of a row: takes its tokens one by one, and says when and why it ends."""

from typing import TYPE_CHECKING

from ...models.model import Outline
from ..config.settings import Sampling
from ..errors import RowError
from ..scheduler.sequence import Sequence
from .failures import non_finite_logits, row_error
from .logprobs import Logprobs
from .rows import Sample
from .stops import StopStrings

if TYPE_CHECKING:
    from .guides import Guide
    from .replies import Reply


class Continuation:
    def __init__(
        self,
        sequence: Sequence,
        sampling: Sampling,
        stop_tokens: frozenset[int],
        outline: Outline,
        guide: "Guide | None",
    ) -> None:
        self.sequence, self.guide = sequence, guide
        top_count, tokenizer = sampling.logprobs, outline.tokenizer
        self.logprobs = None if top_count is None else Logprobs(top_count, tokenizer)
        self.is_stopped = False
        self._binding = guide if guide and guide.is_binding else None  # it alone ends the sample
        self._tokenizer, self._dtype = tokenizer, outline.dtype
        self._stop_tokens, self._ends_in_stop_token = stop_tokens, False
        self._stops = None
        if tokenizer and (stops := sampling.stop_strings):
            self._stops = StopStrings(stops, tokenizer, sequence.tokens, sampling.min_tokens)

    def take(self, token: int) -> bool:
        """Append a sampled token; returns whether the sample ends with it. Raises only RowError."""
        if token < 0:
            if self.guide:
                self.guide.check()  # a grammar that has failed allows no token
            raise RowError("non_finite_logits", non_finite_logits(self._dtype))
        tokens = self.sequence.tokens
        tokens.append(token)
        try:
            if self._binding.is_ended_by(token) if self._binding else token in self._stop_tokens:
                self.is_stopped = self._ends_in_stop_token = True
            elif self.guide and self.guide.take(token):
                self.is_stopped = True
            elif self._stops:
                self.is_stopped = self._stops.is_completed_by(token)
        except BaseException as error:
            raise row_error(error) from None
        return self.is_stopped or len(tokens) == self.sequence.limit

    def sample(self, reply: "Reply | None" = None, index: int = 0) -> Sample:
        """index: among the row's samples"""
        split = self.sequence.prompt
        prompt, output = self.sequence.tokens[:split], self.sequence.tokens[split:]
        spoken = output[:-1] if self._ends_in_stop_token else output
        text = self._tokenizer.continuation(prompt, spoken) if self._tokenizer else ""
        cut = self._stops.cut(text) if self._stops else None
        sample = Sample(
            text=text[:cut],
            token_ids=output,
            finish_reason="stop" if self.is_stopped or cut is not None else "length",
            logprobs=self.logprobs.chosen() if self.logprobs else None,
            top_logprobs=self.logprobs.top() if self.logprobs else None,
        )
        if reply:
            answer = reply.fill(sample, index, prompt, spoken, text[len(sample.text) :])
            if self._binding and self.is_stopped and not sample.tool_calls:
                self._binding.check_answer(answer)
        return sample
