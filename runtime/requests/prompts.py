"""From a request's prompt, in any of its forms, to token ids."""

from functools import lru_cache
from typing import Any, NamedTuple

from ...models.errors import TemplateError
from ...models.model import Outline
from ..config.settings import Sampling
from ..errors import RowError, log
from .failures import row_error
from .rows import ROLES, Request, usual_role

# A text is long if it has this many characters, and this many for each token that the model holds.
LONG_TEXT, LONG_TEXT_PER_TOKEN = 1 << 20, 16


class Text(NamedTuple):
    text: str
    is_plain: bool  # else a chat template has written any start token itself


class Prompts:
    """Rows are tokenised many at a time, so the way has three stages."""

    def __init__(self, outline: Outline, max_len: int) -> None:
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
        for name in ("chat_template_kwargs", "continue_final_message"):
            if getattr(request, name) and not request.messages:
                raise RowError("invalid_request", f"{name} needs messages, or --chat")
        if request.prompt_token_ids:
            return request.prompt_token_ids
        if self._tokenizer is None:
            raise RowError("invalid_request", "a shape has no tokenizer; give prompt_token_ids")
        messages = [_plain_message(*entry) for entry in enumerate(request.messages or [], 1)]
        options = sampling.chat_template_kwargs, sampling.continue_final_message, sampling.date
        try:
            text = request.prompt or self._tokenizer.template.render(messages, *options)
        except TemplateError as error:
            raise RowError("chat_template", str(error)) from None
        # A lone surrogate raises here. The tokenizer would not say what is wrong with it.
        for part in (text, *sampling.stop_strings):
            part.encode()
        # A runaway text would take minutes to tokenise; its start is enough to refuse it.
        start = max(LONG_TEXT, LONG_TEXT_PER_TOKEN * self._max_len)
        if len(text) > start and not sampling.truncate_prompt_tokens:
            tokens = self._tokenizer.encode(text[:start])
            if len(tokens) > self._max_len:
                raise self._too_long(f"over {len(tokens):,}")
        return Text(text, is_plain=not messages)

    def encode(self, prompts: list[Text | list[int]]) -> list[list[int] | RowError]:
        try:
            return [*self._encode_together(prompts)]
        except BaseException as error:
            failure = row_error(error)
        if len(prompts) == 1:
            return [failure]
        return [self.encode([prompt])[0] for prompt in prompts]  # to find whose fault it was

    def _encode_together(self, prompts: list[Text | list[int]]) -> list[list[int]]:
        def tokens_of(is_plain: bool) -> list[list[int]]:
            texts = [p.text for p in prompts if isinstance(p, Text) and p.is_plain == is_plain]
            return self._tokenizer.encode_all(texts, is_plain) if self._tokenizer and texts else []

        encoded = {is_plain: iter(tokens_of(is_plain)) for is_plain in (False, True)}
        return [next(encoded[p.is_plain]) if isinstance(p, Text) else p for p in prompts]

    def fit(self, tokens: list[int], sampling: Sampling) -> list[int]:
        if not tokens:
            raise RowError("empty_prompt", "the prompt has no tokens")
        check_token_ids(tokens, self._vocabulary)
        if kept := sampling.truncate_prompt_tokens:
            room = self._max_len - max(sampling.max_tokens, 1)
            if kept < 0 and room < 1:
                raise RowError("invalid_request", "max_tokens leaves no room for any prompt")
            tokens = tokens[-(kept if kept > 0 else room) :]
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


def _plain_message(number: int, message: dict[str, Any]) -> dict[str, Any]:
    role, content = usual_role(message.get("role")), message.get("content")
    if isinstance(content, list) and content:
        content = "\n".join(_text_of(number, part) for part in content)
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
