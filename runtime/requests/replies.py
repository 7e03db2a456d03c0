"""What a row's output is to hold besides text, and how it is taken apart once it has ended."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from ...models.chat.calls import ToolCall, extract_calls
from ...models.chat.formats import (
    CALL_PARSERS,
    HERMES,
    REASONING_PARSERS,
    CallFormat,
    ReasoningFormat,
    choose_formats,
)
from ...models.chat.reasoning import Stage, split_reasoning, stage_after, without_framing
from ...models.chat.tools import Tools, parameters_by_name
from ...models.tokenizer import Tokenizer
from ..config.settings import Sampling
from ..errors import RowError, SetupError
from .constraints import Constraint, constraint_of
from .failures import Warnings
from .prompts import plain_message, tools_of
from .rows import Request, Sample

TURN_TOKENS = 48  # hold any marker with which a template opens the assistant's turn


@dataclass(slots=True)
class Reply:
    """Of one row. A row that wants plain text has none."""

    tokenizer: Tokenizer
    line: int
    constraint: Constraint | None
    keeps_special: bool
    echo: str = ""
    is_split: bool = False  # into reasoning, content and calls
    thought: ReasoningFormat | None = None
    stage: Stage = Stage.UNDECIDED  # at the prompt's end
    call_forms: tuple[CallFormat, ...] = ()  # all are read, and a grammar writes the first
    tools: Tools = field(default_factory=dict)
    must_call: bool = False
    is_parallel: bool = True

    @property
    def is_bound(self) -> bool:
        """By a grammar."""
        return self.must_call or self.constraint is not None

    @property
    def end_tokens(self) -> set[int]:
        added = self.tokenizer.added_ids
        return {added[form.end_token] for form in self.call_forms if form.end_token in added}

    def fill(
        self, sample: Sample, index: int, prompt: list[int], spoken: list[int], cut: str
    ) -> str:
        """Completes the sample, and returns its answer. cut: what a stop took off its text"""
        answer = sample.text
        if self.is_split or self.keeps_special:
            special = self.tokenizer.special_among(spoken)
            whole = _without_end(self.tokenizer.continuation(prompt, spoken, True), cut, special)
            if self.keeps_special:
                sample.text = whole
            if self.is_split:
                answer = self._split(sample, whole, special, (self.line, index, len(prompt)))
        sample.text = self.echo + sample.text
        return answer

    def _split(self, sample: Sample, text: str, special: str, origin: tuple[int, ...]) -> str:
        def shown(text: str) -> str:
            return text if self.keeps_special else re.sub(special, "", text)

        if thought := self.thought:
            reasoning, text = split_reasoning(text, thought, self.stage, self.is_bound)
            sample.reasoning = reasoning and shown(reasoning)
        calls, text = self._calls(text, has_stopped=sample.finish_reason == "stop")
        if calls:
            sample.tool_calls = [self._openai(call, (*origin, n)) for n, call in enumerate(calls)]
            if sample.finish_reason == "stop":
                sample.finish_reason = "tool_calls"
        if self.constraint and not (calls or self.must_call):  # its white space is part of it
            if thought and self.stage is not Stage.ANSWERING:
                text = text.lstrip("\n").removeprefix(thought.answer_opener)
            sample.content = shown(text)
        else:
            sample.content = shown(without_framing(text, thought) if thought else text).strip()
        return sample.content

    def _calls(self, text: str, has_stopped: bool) -> tuple[list[ToolCall], str]:
        for form in self.call_forms:
            calls, rest = extract_calls(text, form, self.tools)
            # A constrained answer may quote a call, but cannot stand beside one.
            if calls and not (self.constraint and has_stopped and rest.strip()):
                return calls if self.is_parallel else calls[:1], rest
        return [], text

    def _openai(self, call: ToolCall, origin: tuple[int, ...]) -> dict[str, Any]:
        """The id is the same in a rerun, and another in the conversation's next turn."""
        digest = blake2b(repr(origin).encode(), digest_size=12).hexdigest()
        identity = digest[:9] if self.call_forms[0].has_short_ids else f"call_{digest}"
        return {"id": identity, "type": "function", "function": call._asdict()}


class Replies:
    def __init__(self, tokenizer: Tokenizer | None, job: Sampling, warnings: Warnings) -> None:
        for name, known in (
            ("reasoning_parser", [None, "auto", "none", *REASONING_PARSERS]),
            ("tool_call_parser", ["auto", *CALL_PARSERS]),
        ):
            if getattr(job, name) not in known:
                raise SetupError(
                    f"--{name.replace('_', '-')} {getattr(job, name)!r} is unknown; these are "
                    f"known: {', '.join(sorted(filter(None, known)))}"
                )
        self._tokenizer, self._warnings = tokenizer, warnings
        self._formats = lru_cache(maxsize=64)(self._find_formats)

    def of_row(
        self, request: Request, sampling: Sampling, prompt: list[int], is_truncated: bool
    ) -> Reply | None:
        """Raises RowError."""
        if not (sampling.asks_for_more_than_text or request.tool_choice):
            return None
        constraint = constraint_of(sampling)
        if (tokenizer := self._tokenizer) is None:
            if constraint or sampling.tools or sampling.thinking_token_budget >= 0:
                code = constraint.field if constraint else "invalid_request"
                raise RowError(code, "a shape has no tokenizer, so its output cannot be guided")
            return None
        reply = Reply(tokenizer, request.line or 0, constraint, not sampling.skip_special_tokens)
        source = tokenizer.template.source(sampling.chat_template, bool(sampling.tools))
        thoughts, call_forms = self._formats(
            source, sampling.reasoning_parser, sampling.tool_call_parser
        )
        if sampling.tools:
            self._add_tools(reply, request, sampling, call_forms, source)
        elif request.tool_choice not in (None, "none", "auto"):
            raise RowError("invalid_request", "tool_choice needs tools")
        thought = thoughts[0] if thoughts else None
        stage = (
            _stage(request, sampling, prompt, thought, tokenizer) if thought else Stage.UNDECIDED
        )
        self._add_reasoning(reply, sampling, thought, stage)
        if sampling.echo:
            reply.echo = _echo(request, sampling, prompt, is_truncated, tokenizer)
        return reply

    def _find_formats(
        self, source: str, reasoning_parser: str | None, call_parser: str
    ) -> tuple[tuple[ReasoningFormat, ...], tuple[CallFormat, ...]]:
        evidence = source, " ".join(self._tokenizer.added_ids if self._tokenizer else ())
        calls = choose_formats(CALL_PARSERS, call_parser, *evidence)
        if reasoning_parser == "none":
            return (), calls
        return choose_formats(REASONING_PARSERS, reasoning_parser or "auto", *evidence), calls

    def _add_tools(
        self,
        reply: Reply,
        request: Request,
        sampling: Sampling,
        forms: tuple[CallFormat, ...],
        source: str,
    ) -> None:
        reply.is_split, choice = True, sampling.tool_choice
        reply.tools = parameters_by_name(tools_of(sampling))
        reply.is_parallel = sampling.parallel_tool_calls
        if choice not in ("none", "auto", "required"):
            name = _chosen_name(choice, reply.tools)
            reply.tools, reply.is_parallel = {name: reply.tools[name]}, False
        reply.must_call = choice not in ("none", "auto")
        if not (request.messages or sampling.tool_call_parser != "auto"):
            raise RowError(
                "invalid_request",
                "tools needs messages, or --chat; for a prompt that describes them itself, name "
                "the calls' format with --tool-call-parser",
            )
        if choice == "auto" and not forms:
            raise RowError(
                "unsupported",
                "the model has no known format for calls of tools; name one with "
                '--tool-call-parser, or set tool_choice to "required"',
            )
        if request.messages and not re.search(r"\btools\b", source):
            self._warnings.once(
                "the chat template does not show tools to the model; describe them in the "
                "messages, or pass a --chat-template that does"
            )
        if choice != "none":
            reply.call_forms = forms or (HERMES,)  # a grammar can hold any model to it

    def _add_reasoning(
        self, reply: Reply, sampling: Sampling, thought: ReasoningFormat | None, stage: Stage
    ) -> None:
        parser, has_budget = sampling.reasoning_parser, sampling.thinking_token_budget >= 0
        if has_budget and not thought:
            raise RowError(
                "unsupported",
                "thinking_token_budget needs to know how the model marks its reasoning; name "
                "that with --reasoning-parser",
            )
        is_asked = parser not in (None, "none")
        if is_asked or has_budget or (thought and (sampling.tools or sampling.reasoning_effort)):
            reply.is_split, reply.thought, reply.stage = True, thought, stage
        if is_asked and not thought:
            self._warnings.once(
                "--reasoning-parser auto knows no markers of reasoning in this model, so all of "
                "its output is content; name a parser if it does reason"
            )
        elif thought and reply.constraint and not reply.thought and stage is not Stage.ANSWERING:
            self._warnings.once(
                f"{reply.constraint.field} holds from the first token, so the model cannot reason; "
                "pass --reasoning-parser auto to let it, or none to keep it so"
            )


def _chosen_name(choice: str | dict[str, Any], tools: Tools) -> str:
    match choice:
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)} if name in tools:
            return name
        case _:
            raise RowError(
                "invalid_request",
                'tool_choice must be "none", "auto", "required" or name one of the tools, as '
                f'{{"type": "function", "function": {{"name": "{next(iter(tools))}"}}}} does',
            )


def _stage(
    request: Request,
    sampling: Sampling,
    prompt: list[int],
    form: ReasoningFormat,
    tokenizer: Tokenizer,
) -> Stage:
    """A marker in an earlier turn is only a mention of it."""
    if request.messages and not sampling.continue_final_message:
        return stage_after(tokenizer.continuation([], prompt[-TURN_TOKENS:], True), form, False)
    text = tokenizer.continuation([], prompt, True)
    _, opener, begun = text.rpartition(form.opener)
    is_this_turn = not re.search(tokenizer.special_among(prompt), begun)
    if request.messages:
        is_this_turn = is_this_turn and len(begun) <= len(_last_text(request)) + len(opener)
    return stage_after(text, form, is_this_turn)


def _echo(
    request: Request,
    sampling: Sampling,
    prompt: list[int],
    is_truncated: bool,
    tokenizer: Tokenizer,
) -> str:
    """As in vLLM, a conversation echoes only the message that the model goes on with."""
    if request.messages:
        return _last_text(request) if sampling.continue_final_message else ""
    if request.prompt and not is_truncated:
        return request.prompt
    return tokenizer.continuation([], prompt, not sampling.skip_special_tokens)


def _last_text(request: Request) -> str:
    return plain_message(0, request.messages[-1])["content"] or "" if request.messages else ""


def _without_end(text: str, end: str, special: str) -> str:
    """`text` has special tokens, and `end` is its last characters without them."""
    for piece in reversed(pieces := re.split(f"({special})", text)):
        if not end:
            break
        pieces.pop()
        if not re.fullmatch(special, piece):
            pieces += [piece[: -len(end)]] if len(piece) > len(end) else []
            end = end[: -len(piece)] if piece else end
    return "".join(pieces)
