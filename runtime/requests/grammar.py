"""`response_format`: which tokens keep a row's output valid JSON. llguidance does the parsing."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import llguidance
import llguidance.numpy
import msgspec
import numpy as np
from numpy.typing import NDArray

from ...models.tokenizer import Tokenizer
from .constraints import Constraint, refusal
from .schemas import check_schema

# With free white space, a model that is unsure can write nothing else until max_tokens.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A schema could otherwise turn these on, and get output that it does not allow.
STRICT: Any = {"lenient": False, "coerce_one_of": False}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# llguidance compiles by recursion, through up to 50,000 subschemas, and overflowing the stack ends
# the process. Only the part of a stack that is used takes memory.
COMPILER_STACK_BYTES = 512 << 20


class Guide:
    """One sample's place in its grammar."""

    def __init__(
        self, matcher: llguidance.LLMatcher, end_tokens: list[int], constraint: Constraint
    ) -> None:
        self.matcher, self._constraint = matcher, constraint
        self._end_tokens = end_tokens

    def is_ended_by(self, token: int) -> bool:
        self.check()
        return token in self._end_tokens and self.matcher.is_accepting()

    def take(self, token: int) -> bool:
        """Returns whether the token completes the output."""
        self.matcher.consume_token(token)
        self.check()
        return self.matcher.is_stopped()

    def check(self) -> None:
        """A matcher never raises. After an error it says that it has stopped."""
        if self.matcher.is_error():
            raise refusal(self._constraint.field, self.matcher.get_error())

    def check_output(self, text: str) -> None:
        """Of a sample that has stopped. A schema can lead into a dead end, or set separators."""
        if self._constraint.kind != "json":
            return
        try:
            json.loads(text, parse_int=str)
        except ValueError as error:
            raise refusal(
                self._constraint.field, f"the schema let the output end as invalid JSON: {error}"
            ) from None


class Grammars:
    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        ends = sorted(token for token in end_tokens if token < tokenizer.size) or None
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_json(), tokenizer.size, ends)
        except ValueError as error:
            raise refusal(
                "response_format", f"llguidance cannot use the model's tokenizer: {error}"
            ) from None
        self._executor = llguidance.LLExecutor()
        self._compiler = _thread_with_stack(COMPILER_STACK_BYTES)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def guide(self, constraint: Constraint) -> Guide:
        matcher = self._compiled(constraint)
        if isinstance(matcher, str):
            raise refusal(constraint.field, matcher)
        return Guide(matcher.deep_copy(), self._tokenizer.eos_tokens, constraint)

    def masks(self, guides: list[Guide]) -> NDArray[np.int32]:
        """[len(guides), words], a bit for each token that may come next."""
        masks = llguidance.numpy.allocate_token_bitmask(len(guides), self._tokenizer.vocab_size)
        if rows := [(guide.matcher, row) for row, guide in enumerate(guides)]:
            llguidance.numpy.fill_next_token_bitmask_par(self._executor, rows, masks)
        return masks

    def _compile(self, constraint: Constraint) -> llguidance.LLMatcher | str:
        """Or why it cannot be, which is worth caching too."""
        try:
            kind, text = constraint.kind, constraint.source.decode()
            source = msgspec.json.decode(text)
            if kind == "json":
                check_schema(source, len(constraint.source))
                grammar = llguidance.LLMatcher.grammar_from_json_schema(text, LAYOUT, STRICT)
            else:
                grammar = llguidance.grammar_from(kind, text if kind == "choice" else source)
        except ValueError as error:
            return str(error)
        matcher = self._compiler.submit(self._matcher, grammar).result()
        return matcher.get_error() or matcher

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some grammars fail only now, and a dry run should say so
        return matcher


def _thread_with_stack(size: int) -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1), threading.stack_size(size)
    try:
        thread.submit(int)  # starts it
    finally:
        threading.stack_size(usual)
    return thread
