"""Rows whose next token the host must allow: those with a constraint, a forced call or a budget."""

from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...models.chat.reasoning import Stage
from ...models.model import Outline
from ..config.settings import Sampling
from ..errors import RowError, SetupError
from .constraints import Answer, Calls, refusal
from .replies import Reply
from .thinking import ThinkingGuide

if TYPE_CHECKING:
    from .grammar import GrammarGuide, Grammars

Guide: TypeAlias = "GrammarGuide | ThinkingGuide"


class Guides:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    def of_row(self, sampling: Sampling, reply: Reply) -> list[Guide] | None:
        """One for each sample. Raises RowError for what cannot be enforced."""
        answer, budget, form = _answer(reply), sampling.thinking_token_budget, reply.thought
        if answer is None and budget < 0:
            return None
        grammar = self._grammar(answer, sampling) if answer else None
        grammars = [grammar and grammar.copy() for _ in range(sampling.n)]
        if form is None or (answer and reply.stage is Stage.ANSWERING):
            return [grammar for grammar in grammars if grammar]
        stage = Stage.REASONING if reply.stage is Stage.REASONING else Stage.UNDECIDED
        calls, tokenizer = bool(reply.call_forms), reply.tokenizer
        return [ThinkingGuide(form, stage, budget, own, calls, tokenizer) for own in grammars]

    def masks(self, guides: list[Guide]) -> NDArray[np.int32]:
        """[len(guides), words], a bit for each token that may come next."""
        assert self._outline.tokenizer, "a shape has no guides"
        masks = np.full((len(guides), -(-self._outline.tokenizer.size // 32)), -1, np.int32)
        if rows := [(own, row) for row, guide in enumerate(guides) if (own := guide.matcher)]:
            self._grammars.fill(masks, rows)
        for row, guide in enumerate(guides):
            guide.adjust(masks, row)
        return masks

    def _grammar(self, answer: Answer, sampling: Sampling) -> "GrammarGuide":
        for name in ("stop", "stop_token_ids", "min_tokens", "ignore_eos"):
            if getattr(sampling, name):
                message = f"a row with {answer.field} ends where its grammar does; remove {name}"
                raise RowError("invalid_request", message)
        try:
            grammars = self._grammars
        except ValueError as error:
            cause = f"llguidance cannot use the model's tokenizer: {error}"
            raise refusal(answer.field, cause) from None
        return grammars.guide(answer)

    @cached_property
    def _grammars(self) -> "Grammars":
        assert self._outline.tokenizer, "a shape has no guides"
        if not find_spec("llguidance"):
            raise SetupError(
                "response_format, other constraints and forced tool calls need llguidance; "
                "install it, or this package's `json` extra"
            )
        from .grammar import Grammars

        return Grammars(self._outline.tokenizer, self._outline.end_tokens)


def _answer(reply: Reply) -> Answer | None:
    """A row that must call a tool gives no other answer. One that may, can do either."""
    if not reply.is_bound:
        return None
    calls = None
    if reply.call_forms:
        tools = msgspec.json.encode(reply.tools)
        calls = Calls(reply.call_forms[0], tools, reply.is_parallel)
    constraint = None if reply.must_call else reply.constraint
    if reply.thought is None or reply.stage is Stage.ANSWERING:
        return Answer(constraint, calls)
    return Answer(constraint, calls, reply.thought.answer_opener, has_gap=True)
