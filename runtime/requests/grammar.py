"""Which tokens keep a row's answer within its constraint. llguidance does the parsing."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.numpy
import msgspec
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from ...models.tokenizer import Tokenizer
from .constraints import Answer, Constraint, refusal
from .lark import Grammar, Lark, calls_grammar, literal
from .schemas import (
    check_choices,
    check_grammar,
    check_lark,
    check_pattern,
    check_schema,
    check_schemas,
)

# With free white space, a model that is unsure can write nothing else until max_tokens.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A schema could otherwise turn these on, and get output that it does not allow.
STRICT: Any = {"lenient": False, "coerce_one_of": False}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# llguidance compiles by recursion, through up to 50,000 subschemas, and overflowing the stack ends
# the process. Only the part of a stack that is used takes memory.
COMPILER_STACK_BYTES = 512 << 20


class GrammarGuide:
    """One sample's place in its grammar."""

    is_binding = True

    def __init__(
        self, matcher: llguidance.LLMatcher, end_tokens: list[int], answer: Answer
    ) -> None:
        self.matcher, self.end_tokens, self._answer = matcher, end_tokens, answer

    def copy(self) -> "GrammarGuide":
        return GrammarGuide(self.matcher.deep_copy(), self.end_tokens, self._answer)

    def adjust(self, masks: NDArray[np.int32], row: int) -> None:
        """The matcher's mask stands."""

    def is_ended_by(self, token: int) -> bool:
        self.check()
        return token in self.end_tokens and self.matcher.is_accepting()

    def take(self, token: int) -> bool:
        """Returns whether the token completes the output."""
        self.matcher.consume_token(token)
        self.check()
        return self.matcher.is_stopped()

    def check(self) -> None:
        """A matcher never raises. After an error it says that it has stopped."""
        if self.matcher.is_error():
            raise refusal(self._answer.field, self.matcher.get_error())

    def check_answer(self, text: str) -> None:
        """Of a sample that stopped without a call. A schema can lead into a dead end, or set
        separators."""
        field, constraint = self._answer.field, self._answer.constraint
        if constraint is None:
            raise refusal(field, f"the model's format cannot hold this call: {text}")
        try:
            if constraint.kind == "json":
                json.loads(text, parse_int=str)
        except ValueError as error:
            raise refusal(
                field, f"the schema let the output end as invalid JSON: {error}"
            ) from None


class Grammars:
    def __init__(self, tokenizer: Tokenizer, end_tokens: frozenset[int]) -> None:
        """Raises ValueError for a tokenizer that llguidance cannot use."""
        ends = sorted(token for token in end_tokens if token < tokenizer.size) or None
        self._tokenizer = llguidance.LLTokenizer(tokenizer.to_json(), tokenizer.size, ends)
        self._added_ids = tokenizer.added_ids
        self._executor = llguidance.LLExecutor()
        self._compiler = _thread_with_stack(COMPILER_STACK_BYTES)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def guide(self, answer: Answer) -> GrammarGuide:
        matcher = self._compiled(answer)
        if isinstance(matcher, str):
            raise refusal(answer.field, matcher)
        return GrammarGuide(matcher.deep_copy(), self._tokenizer.eos_tokens, answer)

    def fill(self, masks: NDArray[np.int32], rows: list[tuple[llguidance.LLMatcher, int]]) -> None:
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, rows, masks)

    @cached_property
    def _special(self) -> dict[str, int]:
        """llguidance also counts an added token as special if it is in angle brackets."""
        is_special = self._tokenizer.is_special_token
        return {text: token for text, token in self._added_ids.items() if is_special(token)}

    def _compile(self, answer: Answer) -> llguidance.LLMatcher | str:
        """Or why it cannot be, which is worth caching too."""
        try:
            grammars = json.dumps({"grammars": self._grammars(answer)})
        except (ValueError, TypeError) as error:
            return str(error)
        matcher = self._compiler.submit(self._matcher, grammars).result()
        return matcher.get_error() or matcher

    def _grammars(self, answer: Answer) -> list[Grammar]:
        constraint, calls = answer.constraint, answer.calls
        if constraint and not (calls or answer.opener or answer.has_gap):
            return [_grammar_of(constraint)]
        lark, options = Lark(self._special, _of_schema), []
        if constraint:
            options.append(f"{lark.text(answer.opener)} {lark.part(_grammar_of(constraint))}")
        if calls:
            tools = msgspec.json.decode(calls.tools)
            check_schemas(list(tools.values()), len(calls.tools))
            mark = lark.text(calls.form.optional_mark if constraint else "")  # or both begin alike
            options.append(f"{mark} " + calls_grammar(lark, calls.form, tools, calls.is_parallel))
        gap = r"/\n{1,2}/? " if answer.has_gap else ""
        return lark.grammars(gap + lark.either(options))

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # some grammars fail only now, and a dry run should say so
        return matcher


def _grammar_of(constraint: Constraint) -> Grammar:
    source = msgspec.json.decode(constraint.source)
    match constraint.kind:
        case "json":
            check_schema(source, len(constraint.source))
            return _of_schema(source)
        case "regex":
            check_pattern(source)
            lark = f"start: /{llguidance.regex_to_lark(source, 'd')}/"
        case "choice":
            check_choices(source, len(constraint.source))
            lark = "start: " + " | ".join(map(literal, source))
        case "grammar":
            check_grammar(source)
            check_lark(lark := _as_lark(source))
    return {"lark_grammar": lark}


def _of_schema(schema: Any) -> Grammar:
    text = msgspec.json.encode(schema).decode()
    grammar = llguidance.LLMatcher.grammar_from_json_schema(text, LAYOUT, STRICT)
    return {"json_schema": json.loads(grammar)["grammars"][0]["json_schema"]}


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(
            f"the grammar has no Lark rule `start`, and is not GBNF: {error}"
        ) from None


def _thread_with_stack(size: int) -> ThreadPoolExecutor:
    thread, usual = ThreadPoolExecutor(1), threading.stack_size(size)
    try:
        thread.submit(int)  # starts it
    finally:
        threading.stack_size(usual)
    return thread
