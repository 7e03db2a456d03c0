"""What a row's own fields make a chat template write before its messages.

The template is not known yet when rows are ordered, so any of its variables may come first.
"""

from typing import NamedTuple

import msgspec

from .rows import Request

LISTED_VARIABLES = ("tools", "documents")  # that templates print in full


class Preamble(NamedTuple):
    choices: bytes  # rows that differ in these may differ from their first token on
    text: bytes


def preamble_of(request: Request) -> Preamble | None:
    """Of an unchecked request. The job's own settings are the same for all, and do not count."""
    own = request.chat_template, request.reasoning_effort
    if not (request.tools or request.chat_template_kwargs or any(own)):
        return None
    if request.prompt or request.prompt_token_ids:
        return None
    try:
        variables = {"tools": request.tools} | (request.chat_template_kwargs or {})
        lists = [variables.pop(name, None) for name in LISTED_VARIABLES]
        has_choices = variables or any(own)
        choices = msgspec.json.encode([*own, sorted(variables.items())]) if has_choices else b""
        return Preamble(choices, b"".join(map(msgspec.json.encode, filter(None, lists))))
    except Exception:  # checking the request will say what is wrong with it
        return None
