"""Prompts as data sets hold them: in ShareGPT's form, or as JSON in a table's cell."""

from contextlib import suppress
from typing import Any

import msgspec

from ..requests.fields import PROMPT_FIELDS
from .json_lines import UNREADABLE
from .reading import Reading, has_prompt, is_call

SHAREGPT = "conversations"
STRUCTURED = ("messages", "prompt_token_ids", SHAREGPT)
ROLES = {"human": "user", "observation": "tool"}
ROLES |= dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model"], "assistant")


def prompt_fields(reading: Reading) -> tuple[str, ...]:
    """Those that may hold a row's prompt."""
    is_usual = reading.prompt_field == "prompt"
    return (*PROMPT_FIELDS, SHAREGPT) if is_usual else (reading.prompt_field,)


def read_cells(row: dict[str, Any], reading: Reading) -> None:
    """An empty cell is unset, and a cell of text can hold a list only as JSON."""
    names = [name for name in prompt_fields(reading) if name in row]
    for name in names:
        if row[name] == "" and any(row[other] for other in names):
            row[name] = None
        elif name in STRUCTURED and isinstance(row[name], str):
            with suppress(*UNREADABLE):  # the row will be told that it has no list
                row[name] = msgspec.json.decode(row[name], type=list)


def read_sharegpt(row: dict[str, Any], reading: Reading) -> None:
    for name in prompt_fields(reading):
        turns = row.get(name)
        if not (turns and isinstance(turns, list) and isinstance(turns[0], dict)):
            continue
        if name != SHAREGPT or name == reading.prompt_field:
            row[name] = list(map(_message, turns))
        elif not (has_prompt(row, reading) or is_call(row, reading)):  # else it is the user's data
            row["messages"] = list(map(_message, row.pop(name)))


def _message(turn: Any) -> Any:
    if not isinstance(turn, dict) or "role" in turn or not isinstance(turn.get("from"), str):
        return turn
    speaker = turn["from"].strip().lower()
    return {"role": ROLES.get(speaker, speaker), "content": turn.get("value")}
