"""From one line of a JSONL file to a request."""

import difflib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ..config.settings import explain
from ..errors import RowError, log
from ..requests.rows import Request, Result, failed, usual_role
from . import batch_api
from .batch_api import Call

MOST_LINE_BYTES = 64 << 20
MOST_NESTING = 100

FIELDS = frozenset(Request.__struct_fields__) - {"line", "meta"}
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
TEXT_FIELDS = ("id", "prompt", "stop")  # white space counts in these
LENGTH_FIELDS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
# Fields of other engines that cannot be honoured, each with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "structured_outputs": None,
    "tools": [],
    "use_beam_search": False,
}
OPTIONS = FIELDS.union(LENGTH_FIELDS, UNSUPPORTED, ["top_logprobs"])


@dataclass(frozen=True)
class Reading:
    """How to take a row's prompt."""

    prompt_field: str = "prompt"
    chat: bool = False
    system: str | None = None


class Parsed(NamedTuple):
    row: Request | Result  # the result says why there is no request
    call: Call | None = None  # of an OpenAI Batch line


def parse_row(number: int, line: bytes, reading: Reading) -> Parsed:
    request, call = Request(line=number), None
    try:
        row, unsupported = decode_object(number, line), UNSUPPORTED
        if is_call(row, reading):
            call, reading = Call.of(row), replace(reading, prompt_field="prompt")
            row, unsupported = batch_api.body_of(row), UNSUPPORTED | batch_api.UNSUPPORTED
        known = OPTIONS.union(unsupported, [reading.prompt_field])
        request.id = row.get("id")
        request.meta = {name: value for name, value in row.items() if name not in known}
        for name in request.meta:
            _warn_of_near_miss(name)
        fields = _prompt(row, reading, request.meta) | _options(row, reading, unsupported)
        return Parsed(_request(fields | {"line": number, "meta": request.meta}, reading), call)
    except RowError as error:
        return Parsed(failed(request, error), call)


def decode_object(number: int, line: bytes) -> dict[str, Any]:
    if len(line) > MOST_LINE_BYTES:
        raise RowError("line_too_long", f"line {number} is over {MOST_LINE_BYTES >> 20} MiB")
    try:
        row = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"line {number} is not a JSON object in UTF-8: {error}"
        raise RowError("invalid_json", message) from None
    except RecursionError:
        row = None
    may_be_deep = line.count(b"[") + line.count(b"{") > MOST_NESTING
    if row is None or (may_be_deep and _depth(row) > MOST_NESTING):
        raise RowError("invalid_json", f"line {number} nests more than {MOST_NESTING} levels deep")
    return row


def is_call(row: dict[str, Any], reading: Reading) -> bool:
    """A data set may have a `body` or a `custom_id` of its own."""
    has_body = "custom_id" in row and isinstance(row.get("body"), dict)
    return (has_body or str(row.get("url")).startswith("/v1/")) and not has_prompt(row, reading)


def has_prompt(row: dict[str, Any], reading: Reading) -> bool:
    names = PROMPT_FIELDS if reading.prompt_field == "prompt" else [reading.prompt_field]
    return any(row.get(name) is not None for name in names)


def lacks_prompt(fields: list[str], reading: Reading) -> str:
    found = ", ".join(repr(name[:40]) for name in fields[:20]) or "no fields"
    return f"{found}, but no {reading.prompt_field}; name the prompt's field with --prompt-field"


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth


def _prompt(row: dict[str, Any], reading: Reading, meta: dict[str, Any]) -> dict[str, Any]:
    if not has_prompt(row, reading):
        fields = [name for name in row if row[name] is not None]
        raise RowError("no_prompt", f"the row has {lacks_prompt(fields, reading)}")
    prompt = row.get(reading.prompt_field)
    others = [name for name in PROMPT_FIELDS if name != reading.prompt_field]
    forms = {name: row[name] for name in others if row.get(name) is not None}
    if reading.prompt_field != "prompt":
        meta |= forms
        forms = {}
    if prompt is not None:
        if _prompt_form(prompt) in forms:
            raise RowError("invalid_request", f"give prompt or {_prompt_form(prompt)}, not both")
        forms[_prompt_form(prompt)] = prompt
    return forms


def _prompt_form(prompt: Any) -> str:
    """Data sets keep conversations and token ids under any name."""
    if not isinstance(prompt, list) or not prompt or isinstance(prompt[0], str):
        return "prompt"
    return "messages" if isinstance(prompt[0], dict) else "prompt_token_ids"


def _options(row: dict[str, Any], reading: Reading, unsupported: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for name, value in row.items():
        if isinstance(value, str) and name not in TEXT_FIELDS:
            value = value.strip()
        # A table's empty cell is unset, like null.
        if value not in (None, "") and name not in (*PROMPT_FIELDS, reading.prompt_field):
            options[name] = value
    for name in sorted(options.keys() & unsupported.keys()):
        value, idle = options[name], unsupported[name]
        if value != idle and str(value).lower() != str(idle).lower():
            raise RowError("unsupported", f"{name} is not supported; remove it from the row")
    if lengths := [_whole(name, options[name]) for name in LENGTH_FIELDS if name in options]:
        if len(set(lengths)) > 1:
            raise RowError("invalid_request", "max_tokens is given twice, with different values")
        options["max_tokens"] = lengths[0]
    options["logprobs"] = _logprobs(options.get("logprobs"), options.get("top_logprobs"))
    return {name: value for name, value in options.items() if name in FIELDS}


def _logprobs(wanted: Any, top: Any) -> Any:
    """The chat API splits `logprobs: K` into `logprobs: true` and `top_logprobs: K`."""
    switch, top_count = str(wanted).lower(), 0 if top is None else _whole("top_logprobs", top)
    if switch == "true":
        return top_count
    if top_count:
        raise RowError("invalid_request", "top_logprobs needs logprobs to be true")
    return None if switch == "false" else wanted


def _whole(name: str, value: Any) -> int:
    try:
        return msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError as error:
        raise RowError("invalid_request", f"{name}: {error}") from None


def _request(fields: dict[str, Any], reading: Reading) -> Request:
    try:
        request = msgspec.convert(fields, Request, strict=False)
    except msgspec.ValidationError as error:
        raise RowError("invalid_request", explain(error)) from None
    if request.prompt and not request.messages and (reading.chat or reading.system is not None):
        request.prompt, request.messages = None, [{"role": "user", "content": request.prompt}]
    messages = request.messages
    if messages and reading.system and usual_role(messages[0].get("role")) != "system":
        messages.insert(0, {"role": "system", "content": reading.system})
    return request


@lru_cache(maxsize=4096)
def _warn_of_near_miss(name: str) -> None:
    for known in difflib.get_close_matches(name.strip().lower(), OPTIONS, n=1, cutoff=0.87):
        log.warning("the field %r is only copied to meta; did you mean %r?", name, known)
