"""A checkpoint's chat template, with the variables and helpers that transformers gives it."""

from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NoReturn

import jinja2

from ..checkpoint import Checkpoint
from ..errors import TemplateError
from .messages import (
    Message,
    as_in_the_api,
    called_names,
    for_templates,
    with_short_ids,
    without_developer,
)
from .sandbox import LimitedTemplate

END_MARK = "SPARSEGEN_END_OF_MESSAGE"
LONGEST_SOURCE = 1 << 20
DEEPSEEK_V32_PROMPT = "<｜begin▁of▁sentence｜>SYSTEM<｜User｜>QUESTION<｜Assistant｜></think>"  # noqa: RUF001


class ChatTemplate:
    """Compiled on first use, so that plain prompts never depend on it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # Fetched now: trouble with the hub is the job's, and not some row's.
        self._file = checkpoint.find("chat_template.jinja")
        checkpoint.find("chat_template.json")
        self._settings = checkpoint.tokenizer_settings()
        self._compiled = lru_cache(maxsize=16)(self._compile)
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        continues: bool,
        date: str | None = None,
        source: str | None = None,
    ) -> str:
        """The text up to the assistant's turn, or with `continues` to the last message's end.

        date: the template's today, as YYYY-MM-DD, in place of the clock's
        source: a template in place of the model's
        """
        source = self.source(source, bool(variables.get("tools")))
        now = datetime.fromisoformat(date) if date else datetime.now()
        helpers = {"raise_exception": _refuse, "strftime_now": now.strftime}
        usual = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        variables = self.special_tokens | helpers | usual | variables
        if not _knows_developer(source):
            messages = without_developer(messages)
        if _wants_short_ids(source):
            messages = with_short_ids(messages)
        if not continues:
            return self._render_with_calls(source, messages, variables)
        *earlier, last = messages
        begun = last.get("content") or ""
        marked = last | {"content": f"{begun}{END_MARK} "}
        text = self._render_with_calls(source, [*earlier, marked], variables)
        before, mark, after = text.rpartition(END_MARK)
        if not mark:
            raise TemplateError("the chat template drops the last message, so it cannot go on")
        if not before.rstrip().endswith(begun.strip()):
            raise TemplateError(
                "the chat template rewrites the last message, as many do with <think>, so it "
                "cannot go on; give the whole text as a plain prompt"
            )
        # A template that trimmed the mark's space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def source(self, given: str | None = None, has_tools: bool = False) -> str:
        """Of the template that a row gets; empty if there is none."""
        sources = self._sources
        return given or (has_tools and sources.get("tool_use")) or sources.get("default") or ""

    def check(self, source: str) -> None:
        """Raises TemplateError for a user's template that cannot be compiled."""
        if isinstance(problem := self._compiled(source), str):
            raise TemplateError(problem)

    def _render_with_calls(
        self, source: str, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        """A few templates, such as DeepSeek V3's, show tool calls only in OpenAI's own form."""
        usual, names = for_templates(messages), called_names(messages)
        others = (as_in_the_api(usual, no_content) for no_content in (None, ""))
        for form in chain([usual, messages], others) if names else ():
            with suppress(TemplateError):
                text = self._render(source, form, variables)
                if all(name in text for name in names):
                    return text
        return self._render(source, usual, variables)

    def _render(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        if isinstance(template := self._compiled(source), str):
            raise TemplateError(template)
        try:
            return template.render(variables | {"messages": messages})
        except jinja2.exceptions.SecurityError as error:
            raise TemplateError(f"the chat template was stopped: {error}") from None
        except Exception as error:  # a template is a program, and the row is its input
            raise TemplateError(f"the chat template refused the messages: {error}") from None

    @cached_property
    def _sources(self) -> dict[str, str]:
        """By name. Some models have a second template for tools."""
        if self._file:
            return {"default": self._file.read_text(encoding="utf-8-sig")}
        stored = self._settings.get("chat_template")
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}
        stored = stored or self._checkpoint.read_json("chat_template.json").get("chat_template")
        return {"default": stored or ""}

    def _compile(self, source: str) -> LimitedTemplate | str:
        """Or why there is none, so that a broken one is not compiled again for every row."""
        if not source:
            return _no_template(self._checkpoint.read_json("config.json").get("model_type"))
        whose = "the model's" if source in self._sources.values() else "the given"
        if len(source) > LONGEST_SOURCE:
            return f"{whose} chat template has more than {LONGEST_SOURCE:,} characters"
        try:
            return LimitedTemplate(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            return f"{whose} chat template is broken: {error}"


@lru_cache(maxsize=16)
def _knows_developer(source: str) -> bool:
    return "'developer'" in source or '"developer"' in source


@lru_cache(maxsize=16)
def _wants_short_ids(source: str) -> bool:
    return "[TOOL_CALLS]" in source


def _no_template(model_type: str | None) -> str:
    advice = "give it a plain prompt"
    if model_type == "deepseek_v32":
        advice = (
            "DeepSeek V3.2 ships a Python script in its place, which is never run; pass a prompt "
            f"such as {DEEPSEEK_V32_PROMPT}, with <think> at its end for thinking"
        )
    return f"the model has no chat template; {advice}, or pass a Jinja file with --chat-template"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
