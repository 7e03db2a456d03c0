"""Follows a sample through its reasoning: closes it at the budget, and then starts any grammar."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...models.chat.formats import ReasoningFormat
from ...models.chat.reasoning import Stage
from ...models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from .grammar import GrammarGuide


class ThinkingGuide:
    """Markers are found in the tokens' bytes, since a model may have no token for them."""

    def __init__(
        self,
        form: ReasoningFormat,
        stage: Stage,
        budget: int,
        answer: "GrammarGuide | None",
        may_call: bool,
        tokenizer: Tokenizer,
    ) -> None:
        """budget: tokens of reasoning; -1 is any number"""
        self.is_binding = answer is not None
        self._form, self._stage, self._left, self._answer = form, stage, budget, answer
        self._opener, self._closer = form.opener.encode(), form.closer.encode()
        self._tokens_of: Callable[[str], list[int]] = tokenizer.encode_marker
        self._bytes_of: Callable[[int], bytes] = tokenizer.token_bytes
        # A model that is cut short might only open another message of reasoning.
        self._way_out = "" if answer or may_call else form.answer_opener
        self._seen = b""  # all that may be the opener's start, or the closer's
        self._forced = deque[int]()
        # An answer with no reasoning before it. It may begin as the opener does.
        self._direct = answer.copy() if answer and stage is Stage.UNDECIDED else None
        if stage is Stage.REASONING:
            self._reason()

    @property
    def matcher(self) -> "LLMatcher | None":
        grammar = self._grammar
        return grammar.matcher if grammar else None

    def adjust(self, masks: NDArray[np.int32], row: int) -> None:
        """masks: [rows, words]; this row has its matcher's bits, or else all"""
        mask = masks[row].view(np.uint32)
        if self._forced:
            mask[:] = 0
            _set(mask, self._forced[0], True)
        elif self._answer and self._stage is Stage.REASONING:
            for token in self._answer.end_tokens:
                _set(mask, token, False)
        elif self._answer and self._stage is Stage.UNDECIDED:
            if not self._direct:
                mask[:] = 0
            rest = self._opener[len(self._seen) :].decode()
            _set(mask, self._tokens_of(rest)[0], True)

    def is_ended_by(self, token: int) -> bool:
        grammar = self._grammar
        return grammar is not None and grammar.is_ended_by(token)

    def take(self, token: int) -> bool:
        """Returns whether the token completes the output."""
        if self._forced:
            self._forced.popleft()
        elif self._stage is Stage.UNDECIDED:
            return self._take_first(token)
        elif self._stage is Stage.REASONING:
            return self._take_thought(token)
        elif self._answer:
            return self._answer.take(token)
        return False

    def check(self) -> None:
        if grammar := self._grammar:
            grammar.check()

    def check_answer(self, text: str) -> None:
        if self._answer:
            self._answer.check_answer(text)

    @property
    def _grammar(self) -> "GrammarGuide | None":
        """The one that the next token must follow."""
        if self._forced or self._stage is Stage.REASONING:
            return None
        return self._direct if self._stage is Stage.UNDECIDED else self._answer

    def _take_first(self, token: int) -> bool:
        self._seen = (self._seen + self._bytes_of(token)).lstrip()
        if self._seen.startswith(self._opener):
            self._stage, self._seen, self._direct = Stage.REASONING, b"", None
            self._reason()
            return False
        if not self._opener.startswith(self._seen):
            self._stage, self._answer = Stage.ANSWERING, self._direct
        elif self._direct and not self._direct.matcher.validate_tokens([token]):
            self._direct = None
        return self._direct is not None and self._direct.take(token)

    def _take_thought(self, token: int) -> bool:
        seen = self._seen + self._bytes_of(token)
        _, closer, beyond = seen.partition(self._closer)
        if closer:
            self._close(self._form.next_message)
            begun = self._tokens_of(beyond.strip().decode(errors="replace")) if beyond else []
            return self._answer is not None and any(map(self._answer.take, begun))
        self._seen, self._left = seen[-len(self._closer) :], self._left - 1
        self._reason()
        return False

    def _reason(self) -> None:
        """Before each token of reasoning."""
        form = self._form
        if self._left == 0:
            is_one_token = len(self._tokens_of(form.closer)) == 1
            sizes = range(0 if is_one_token else len(self._closer) - 1, -1, -1)
            begun = next(size for size in sizes if self._seen.endswith(self._closer[:size]))
            self._close(form.closer[begun:] + form.next_message + self._way_out)
        elif self._answer and self._seen.endswith(self._closer[:-1]):
            # The next token might run past the closer, where no mask would hold it to the grammar.
            self._close(form.closer[-1] + form.next_message)

    def _close(self, forced: str) -> None:
        self._forced.extend(self._tokens_of(forced) if forced else [])
        # Without a grammar the model may open its reasoning again, on the same budget.
        self._stage, self._seen = Stage.ANSWERING if self._answer else Stage.UNDECIDED, b""


def _set(mask: NDArray[np.uint32], token: int, is_allowed: bool) -> None:
    bit = np.uint32(1 << token % 32)
    mask[token // 32] = mask[token // 32] | bit if is_allowed else mask[token // 32] & ~bit
