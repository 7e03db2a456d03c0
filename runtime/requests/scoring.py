"""A row that scores continuations: the sequences that feed them, and the sums of their logprobs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...kernels.layout import LEAST_LOGPROB
from ...models.model import Outline
from ..errors import RowError
from ..scheduler.plan import Draw
from ..scheduler.sequence import Outlook, Sequence
from .adapters import adapter_number
from .failures import non_finite_logits
from .ordering import PlannedRequest
from .rows import Request, Result, Score, result_of

# Each is a row of the last layer beyond the step's tokens, so their number is bounded.
MOST_ENDINGS = 8


@dataclass(slots=True)
class _Pass:
    """Continuations that differ only in their last token, which is never fed."""

    sequence: Sequence
    place: int  # of the token that the next report is about
    scores: list[Score] = field(default_factory=list)  # one for each ending


def windows(prompt: list[int], tokens: list[int], max_len: int) -> Iterator[tuple[list[int], int]]:
    """Runs of the text, each with the number of its last tokens that it scores.

    Every token is scored once. The last run reaches back, so that it too fills the context.
    """
    text = prompt + tokens
    for first in range(len(prompt), len(text), max_len):
        end = min(first + max_len, len(text))
        yield text[max(end - max_len - 1, 0) : end], end - first


class Scoring:
    def __init__(
        self,
        request: Request,
        prompt: list[int],
        continuations: list[list[int]],
        max_len: int,
        returns_prompt: bool,
        outline: Outline,
    ) -> None:
        self.request, self.prompt = request, prompt
        self._returns_prompt, self._dtype = returns_prompt, outline.dtype
        self._adapter = adapter_number(request.lora_name, outline)
        self._scores = [Score(0.0, len(tokens), True) for tokens in continuations]
        self._passes: dict[Sequence, _Pass] = {}
        latest: dict[tuple[int, ...], _Pass] = {}
        for score, tokens in zip(self._scores, continuations, strict=True):
            for (*fed, ending), count in windows(prompt, tokens, max_len):
                own = latest.get(key := (count, *fed))
                if own is None or len(own.scores) == MOST_ENDINGS:
                    own = latest[key] = self._new_pass(fed, count)
                own.sequence.endings += (ending,)
                own.scores.append(score)
        self.sequences = list(self._passes)

    @property
    def unfinished(self) -> list[Sequence]:
        return list(self._passes)

    @property
    def is_finished(self) -> bool:
        return not self._passes

    def take(self, sequence: Sequence, report: NDArray[np.float32]) -> bool:
        """Add the next report on a sequence; returns whether it was the last. Raises RowError."""
        own, (logprob, best_logprob, best) = self._passes[sequence], report[:3].tolist()
        if not best_logprob > LEAST_LOGPROB:  # a kernel may have turned NaN into that
            raise RowError("non_finite_logits", non_finite_logits(self._dtype))
        if (ending := own.place - sequence.prompt) < 0:
            token, scores = sequence.tokens[own.place], own.scores
        else:
            token, scores = sequence.endings[ending], [own.scores[ending]]
        for score in scores:
            score.logprob += logprob
            score.greedy &= token == best
        own.place += 1
        if is_last := ending + 1 == len(own.scores):
            del self._passes[sequence]
        return is_last

    def result(self) -> Result:
        return result_of(
            self.request,
            finish_reason="length",  # as for any row that asks for no tokens
            prompt_tokens=len(self.prompt),
            prompt_token_ids=self.prompt if self._returns_prompt else None,
            continuations=self._scores,
        )

    def _new_pass(self, fed: list[int], count: int) -> _Pass:
        request = self.request
        sequence = Sequence(
            fed,
            limit=len(fed) + 1,
            draw=Draw(),
            prompt_logprobs=1,  # the likeliest token tells `greedy`
            scored=len(fed) - count,
            adapter=self._adapter,
            kin=str(request.line).encode(),
            counts_hits=not self._passes,
            outlook=request.outlook if isinstance(request, PlannedRequest) else Outlook(),
        )
        own = self._passes[sequence] = _Pass(sequence, sequence.scored + 1)
        return own
