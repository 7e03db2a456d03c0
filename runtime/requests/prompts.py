"""From a request's prompt, in any of its forms, to token ids."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from ...models.chat import ChatTemplate
from ...models.chat.messages import Message
from ...models.chat.tools import usual_tools
from ...models.errors import TemplateError
from ...models.model import Outline
from ..config.settings import Sampling
from ..errors import RowError, log
from .failures import Warnings, row_error
from .rows import ROLES, Request, usual_role

# A text is long if it has this many characters, and this many for each token that the model holds.
LONG_TEXT, LONG_TEXT_PER_TOKEN = 1 << 20, 16
CHAT_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "reasoning_effort",
)


class Text(NamedTuple):
    text: str
    adds_special: bool  # a chat template writes any start token itself


def truncated(tokens: list[int], sampling: Sampling, room: int) -> list[int]:
    """For a row that sets `truncate_prompt_tokens`. room: the tokens that -1 keeps"""
    kept = sampling.truncate_prompt_tokens if sampling.truncate_prompt_tokens > 0 else room
    return tokens[-kept:] if sampling.truncation_side == "left" else tokens[:kept]


class Prompts:
    """Rows are tokenised many at a time, so the way has three stages."""

    def __init__(self, outline: Outline, max_len: int, warnings: Warnings) -> None:
        self._warnings = warnings
        self._tokenizer, self._vocabulary = outline.tokenizer, outline.config.vocabulary
        self._max_len, self._context = max_len, outline.config.context

    def render(self, request: Request, sampling: Sampling) -> Text | list[int]:
        forms = (request.prompt, request.messages, request.prompt_token_ids)
        if sum(form is not None for form in forms) != 1:
            raise RowError(
                "invalid_request", "give exactly one of prompt, messages and prompt_token_ids"
            )
        if not any(forms):
            raise RowError("empty_prompt", "the prompt is empty")
        for name in () if request.messages else CHAT_OPTIONS:
            if not getattr(sampling, name):
                continue
            if getattr(request, name):
                raise RowError("invalid_request", f"{name} needs messages, or --chat")
            if request.prompt:
                self._warnings.once(f"the job's {name} does nothing for a plain prompt; add --chat")
        if request.prompt_token_ids:
            return request.prompt_token_ids
        if self._tokenizer is None:
            raise RowError("invalid_request", "a shape has no tokenizer; give prompt_token_ids")
        text = request.prompt or self._chat(
            request.messages or [], sampling, self._tokenizer.template
        )
        # A lone surrogate raises here. The tokenizer would not say what is wrong with it.
        for part in (text, *sampling.stop_strings):
            part.encode()
        # A runaway text would take minutes to tokenise; its start is enough to refuse it.
        start = max(LONG_TEXT, LONG_TEXT_PER_TOKEN * self._max_len)
        if len(text) > start and not sampling.truncate_prompt_tokens:
            tokens = self._tokenizer.encode(text[:start])
            if len(tokens) > self._max_len:
                raise self._too_long(f"over {len(tokens):,}")
        adds_special = sampling.add_special_tokens
        return Text(text, not request.messages if adds_special is None else adds_special)

    def _chat(self, messages: list[Message], sampling: Sampling, template: ChatTemplate) -> str:
        messages = [plain_message(*entry) for entry in enumerate(messages, 1)]
        variables = sampling.chat_template_kwargs
        if sampling.tools:
            variables = {"tools": tools_of(sampling)} | variables
        if effort := sampling.reasoning_effort:
            source = template.source(sampling.chat_template, bool(sampling.tools))
            variables = self._effort_variables(effort, source) | variables
        options = sampling.continue_final_message, sampling.date, sampling.chat_template
        try:
            return template.render(messages, variables, *options)
        except TemplateError as error:
            raise RowError("chat_template", str(error)) from None

    def _effort_variables(self, effort: str, source: str) -> dict[str, Any]:
        """Most templates know only whether to think, and DeepSeek's have their own name for it."""
        if not re.search(r"reasoning_effort|enable_thinking|\bthinking is defined", source):
            self._warnings.once("the chat template takes no reasoning_effort, so it does nothing")
        thinks = effort != "none"
        return {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}

    def encode(self, prompts: list[Text | list[int]]) -> list[list[int] | RowError]:
        try:
            return [*self._encode_together(prompts)]
        except BaseException as error:
            failure = row_error(error)
        if len(prompts) == 1:
            return [failure]
        return [self.encode([prompt])[0] for prompt in prompts]  # to find whose fault it was

    def _encode_together(self, prompts: list[Text | list[int]]) -> list[list[int]]:
        def tokens_of(adds_special: bool) -> list[list[int]]:
            texts = [
                p.text for p in prompts if isinstance(p, Text) and p.adds_special == adds_special
            ]
            return (
                self._tokenizer.encode_all(texts, adds_special) if self._tokenizer and texts else []
            )

        encoded = {adds_special: iter(tokens_of(adds_special)) for adds_special in (False, True)}
        return [next(encoded[p.adds_special]) if isinstance(p, Text) else p for p in prompts]

    def fit(self, tokens: list[int], sampling: Sampling) -> list[int]:
        if not tokens:
            raise RowError("empty_prompt", "the prompt has no tokens")
        check_token_ids(tokens, self._vocabulary)
        if kept := sampling.truncate_prompt_tokens:
            room = self._max_len - max(sampling.max_tokens, 1)
            if kept < 0 and room < 1:
                raise RowError("invalid_request", "max_tokens leaves no room for any prompt")
            tokens = truncated(tokens, sampling, room)
        if len(tokens) >= self._max_len:
            raise self._too_long(f"{len(tokens):,}")
        return tokens

    def _too_long(self, tokens: str) -> RowError:
        limit = f"the model holds {self._context:,};"
        if self._max_len < self._context:
            limit = f"--max-model-len is {self._max_len:,}; raise it, up to {self._context:,}, or"
        return RowError(
            "prompt_too_long",
            f"{tokens} tokens, but {limit} shorten the prompt so that it leaves room for an "
            "answer, or set truncate_prompt_tokens",
        )


def check_token_ids(tokens: list[int], vocabulary: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            raise RowError(
                "invalid_token", f"token id {token} is outside the vocabulary of {vocabulary:,}"
            )


def tools_of(sampling: Sampling) -> list[dict[str, Any]]:
    try:
        return usual_tools(sampling.tools)
    except ValueError as error:
        raise RowError("invalid_request", f"tools: {error}") from None


def plain_message(number: int, message: dict[str, Any]) -> dict[str, Any]:
    role, content = usual_role(message.get("role")), message.get("content")
    if isinstance(content, list) and content:
        content = "\n".join(_text_of(number, part) for part in content)
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    may_be_empty = role == "assistant" or message.get("tool_calls")
    if may_be_empty and content == []:
        content = None
    has_content = isinstance(content, str) or (may_be_empty and content is None)
    if not (role and isinstance(role, str) and has_content):
        raise RowError("invalid_request", f"message {number} needs a role and text as content")
    if role not in ROLES:
        _warn_of_role(role[:40])
    # Templates test for a key such as tool_calls, which a data set may have filled with null.
    given = {name: value for name, value in message.items() if value is not None}
    return given | {"role": role, "content": content}


def _text_of(number: int, part: Any) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text", "text": str(text)}:
            return text
        case _:
            raise RowError("unsupported", f"message {number} has a part that is not text")


@lru_cache(maxsize=256)
def _warn_of_role(role: str) -> None:
    log.warning("the role %r is none of %s; the template gets it as it is", role, ", ".join(ROLES))
