"""One sample of a row: takes its tokens one by one, and says when and why it ends."""

from typing import TYPE_CHECKING

from ...models.tokenizer import Tokenizer
from ..config.settings import Sampling
from ..errors import RowError
from ..scheduler.sequence import Sequence
from .logprobs import Logprobs
from .rows import Sample

if TYPE_CHECKING:
    from .grammar import Guide


class Continuation:
    def __init__(
        self,
        sequence: Sequence,
        sampling: Sampling,
        stop_tokens: frozenset[int],
        tokenizer: Tokenizer | None,
        guide: "Guide | None",
    ) -> None:
        self.sequence, self.guide = sequence, guide
        top_count = sampling.logprobs
        self.logprobs = None if top_count is None else Logprobs(top_count, tokenizer)
        self.is_stopped = False
        self._tokenizer = tokenizer
        self._stop_tokens, self._ends_in_stop_token = stop_tokens, False
        self._stops = sampling.stop_strings
        self._stream = tokenizer.streamer(sequence.tokens) if tokenizer and self._stops else None
        self._recent_text = ""
        self._earliest_end = sequence.prompt + sampling.min_tokens
        self._spared_characters = 0  # of the first `min_tokens` tokens, where no stop counts

    def take(self, token: int) -> bool:
        """Append a sampled token; returns whether the sample ends with it."""
        if token < 0:
            message = "the model's logits were not finite; try --dtype bfloat16 or float32"
            raise RowError("non_finite_logits", message)
        tokens = self.sequence.tokens
        tokens.append(token)
        if self.guide.is_ended_by(token) if self.guide else token in self._stop_tokens:
            self.is_stopped = self._ends_in_stop_token = True
        elif self.guide:
            self.is_stopped = self.guide.take(token)
        elif self._stream:
            self.is_stopped = self._completes_a_stop(self._stream(token))
        return self.is_stopped or len(tokens) == self.sequence.limit

    def sample(self) -> Sample:
        split = self.sequence.prompt
        prompt, output = self.sequence.tokens[:split], self.sequence.tokens[split:]
        spoken = output[:-1] if self._ends_in_stop_token else output
        text = self._tokenizer.continuation(prompt, spoken) if self._tokenizer else ""
        cut = self._first_stop(text, self._spared_characters)
        return Sample(
            text=text[:cut],
            token_ids=output,
            finish_reason="stop" if self.is_stopped or cut is not None else "length",
            logprobs=self.logprobs.chosen() if self.logprobs else None,
            top_logprobs=self.logprobs.top() if self.logprobs else None,
        )

    def _completes_a_stop(self, added: str) -> bool:
        before, text = len(self._recent_text), self._recent_text + added
        self._recent_text = text[-max(map(len, self._stops)) :]
        if len(self.sequence.tokens) > self._earliest_end:
            return self._first_stop(text, before) is not None
        self._spared_characters += len(added)
        return False

    def _first_stop(self, text: str, spared: int) -> int | None:
        """Where it starts, among the stops that end past the first `spared` characters."""
        starts = [text.find(stop, max(spared - len(stop) + 1, 0)) for stop in self._stops]
        return min((start for start in starts if start >= 0), default=None)
