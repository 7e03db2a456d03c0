"""A checkpoint's chat template, rendered in a sandbox with the helpers that transformers offers."""

import json
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .checkpoint import Checkpoint
from .errors import TemplateError

END_MARK = "SPARSEGEN_END_OF_MESSAGE"


class ChatTemplate:
    """Compiled on first use, so that plain prompts never depend on it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        older = checkpoint.read_json("special_tokens_map.json")
        self._settings = older | checkpoint.read_json("tokenizer_config.json")
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], continues: bool
    ) -> str:
        """The text up to the assistant's turn, or with `continues` to the last message's end."""
        if self._template is None:
            raise TemplateError("the model has no chat template; give it a plain prompt")
        if continues:
            *earlier, last = messages
            messages = [*earlier, last | {"content": f"{last.get('content') or ''}{END_MARK} "}]
        usual = {"tools": None, "documents": None, "add_generation_prompt": not continues}
        try:
            text = self._template.render(usual | variables | {"messages": messages})
        except Exception as error:  # a template is a program, and the row is its input
            raise TemplateError(f"the chat template refused the messages: {error}") from None
        if not continues:
            return text
        before, mark, after = text.rpartition(END_MARK)
        if not mark:
            raise TemplateError("the chat template drops the last message, so it cannot go on")
        # A template that trimmed the mark's space would have trimmed the message's too.
        return before if after.startswith(" ") else before.rstrip()

    def _source(self) -> str | None:
        if path := self._checkpoint.find("chat_template.jinja"):
            return path.read_text(encoding="utf-8-sig")
        stored = self._settings.get("chat_template")
        if isinstance(stored, list):
            return {entry["name"]: entry["template"] for entry in stored}.get("default")
        return stored or self._checkpoint.read_json("chat_template.json").get("chat_template")

    @cached_property
    def _template(self) -> jinja2.Template | None:
        source = self._source()
        if source is None:
            return None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        try:
            return environment.from_string(source, self.special_tokens | helpers)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"the model's chat template is broken: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
