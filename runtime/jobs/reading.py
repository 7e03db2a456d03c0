"""From the lines of a JSONL file to requests."""

import codecs
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from ..errors import RowError, SetupError, log
from ..settings import explain
from .rows import Failure, Request, Result

FIELDS = frozenset(Request.__struct_fields__) - {"line", "meta"}
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
LENGTH_FIELDS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
# Fields of other engines that cannot be honoured, each with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "best_of": 1,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": None,
    "min_p": 0,
    "min_tokens": 0,
    "n": 1,
    "presence_penalty": 0,
    "prompt_logprobs": None,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "tools": [],
    "top_logprobs": 0,
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
}
KNOWN = FIELDS.union(LENGTH_FIELDS, UNSUPPORTED)


@dataclass(frozen=True)
class Reading:
    """How to take a row's prompt."""

    prompt_field: str = "prompt"
    chat: bool = False
    system: str | None = None


def check_input(source: Path) -> None:
    if source.is_dir():
        raise SetupError(f"{source} is a folder; give a JSONL file")
    if not source.exists():
        raise SetupError(f"{source} does not exist")


def filled_lines(file: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Lines that are not blank, with their 1-based numbers. Only a line feed ends one."""
    for number, line in enumerate(file, 1):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def parse_row(number: int, line: bytes, reading: Reading) -> Request | Result:
    """The line's request, or the result that says why it is none."""
    try:
        row = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"line {number} is not a JSON object in UTF-8: {error}"
        return Result(id=number, line=number, error=Failure("invalid_json", message))
    meta = {name: row[name] for name in row if name not in KNOWN and name != reading.prompt_field}
    for name in meta:
        _warn_of_near_miss(name)
    try:
        return _request(
            {name: row[name] for name in row if row[name] is not None}, number, meta, reading
        )
    except RowError as error:
        identity = number if row.get("id") is None else row["id"]
        return Result(id=identity, line=number, meta=meta, error=Failure(error.code, str(error)))


def _request(row: dict[str, Any], line: int, meta: dict[str, Any], reading: Reading) -> Request:
    found = ", ".join(row) or "no fields"
    prompt = row.pop(reading.prompt_field, None)
    if reading.prompt_field != "prompt":
        meta |= {name: row.pop(name) for name in PROMPT_FIELDS if name in row}
    if prompt is not None:
        if _prompt_form(prompt) in row:
            raise RowError("invalid_request", f"give prompt or {_prompt_form(prompt)}, not both")
        row[_prompt_form(prompt)] = prompt
    if not any(name in row for name in PROMPT_FIELDS):
        raise RowError(
            "no_prompt",
            f"the row has {found}, but no {reading.prompt_field}; "
            "name the prompt's field with --prompt-field",
        )
    for name in row.keys() & UNSUPPORTED.keys():
        if row[name] != UNSUPPORTED[name] and row[name] is not False:
            raise RowError("unsupported", f"{name} is not supported; remove it from the row")
    if lengths := [row[name] for name in LENGTH_FIELDS if name in row]:
        if any(length != lengths[0] for length in lengths):
            raise RowError("invalid_request", "max_tokens is given twice, with different values")
        row["max_tokens"] = lengths[0]

    fields = {name: value for name, value in row.items() if name in FIELDS}
    try:
        request = msgspec.convert(fields | {"line": line, "meta": meta}, Request, strict=False)
    except msgspec.ValidationError as error:
        raise RowError("invalid_request", explain(error)) from None
    if request.prompt and not request.messages and (reading.chat or reading.system is not None):
        request.prompt, request.messages = None, [{"role": "user", "content": request.prompt}]
    if request.messages and reading.system and request.messages[0].get("role") != "system":
        request.messages.insert(0, {"role": "system", "content": reading.system})
    return request


def _prompt_form(prompt: Any) -> str:
    """Data sets keep conversations and token ids under any name."""
    if not isinstance(prompt, list) or not prompt or isinstance(prompt[0], str):
        return "prompt"
    return "messages" if isinstance(prompt[0], dict) else "prompt_token_ids"


@lru_cache(maxsize=4096)
def _warn_of_near_miss(name: str) -> None:
    for known in difflib.get_close_matches(name.strip().lower(), KNOWN, n=1, cutoff=0.87):
        log.warning("the field %r is only copied to meta; did you mean %r?", name, known)
