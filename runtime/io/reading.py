"""From a row's fields to its requests."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ..config.settings import explain
from ..errors import RowError
from ..requests.rows import Request, failed, usual_role
from .batch_api import Call, body_of, prompts_of
from .foreign_fields import REFUSED, REFUSED_IN_BODY, is_same
from .forms import PLAIN, PROMPT_STRIDE, Parsed

FIELDS = frozenset(Request.__struct_fields__) - {
    "line",
    "meta",
    "tool_choice",
    "parallel_tool_calls",
    "thinking_token_budget",
    "reasoning_effort",
    "chat_template",
    "add_special_tokens",
    "truncation_side",
    "return_prompt_token_ids",
}
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
TEXT_FIELDS = ("id", "prompt", "stop")  # white space counts in these
LENGTH_FIELDS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
OPTIONS = FIELDS.union(LENGTH_FIELDS, REFUSED, ["top_logprobs"])


@dataclass(frozen=True)
class Reading:
    """How to take a row's prompt."""

    prompt_field: str = "prompt"
    chat: bool = False
    system: str | None = None


def parse_row(
    line: int, row: dict[str, Any], reading: Reading, has_options: bool = True
) -> list[Parsed]:
    """One for each of its prompts, or one that says why it cannot run."""
    if has_options and is_call(row, reading):
        return _parse_call(line, row, replace(reading, prompt_field="prompt"))
    known = OPTIONS if has_options else frozenset(["id", *PROMPT_FIELDS])
    request, fields = _split(line, row, known | {reading.prompt_field})
    try:
        return [Parsed(_request(request, fields, reading, REFUSED), PLAIN)]
    except RowError as error:
        return [Parsed(failed(request, error), PLAIN)]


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


def _parse_call(line: int, row: dict[str, Any], reading: Reading) -> list[Parsed]:
    call, bare = Call.of(row), Request(line=line)
    try:
        bare, fields = _split(line, body_of(row), OPTIONS.union(REFUSED_IN_BODY))
        echoes = not call.is_chat and is_same(fields.get("echo"), True)
        if echoes:
            del fields["echo"]
        prompts = [fields.get("prompt")] if call.is_chat else prompts_of(fields.get("prompt"))
        requests = [
            _request(bare, fields | {"prompt": prompt}, reading, REFUSED_IN_BODY)
            for prompt in prompts
        ]
        for index, request in enumerate(requests):
            request.line = line + index * PROMPT_STRIDE
        call = call.asking(requests, echoes)
        return [Parsed(request, call) for request in requests]
    except RowError as error:
        return [Parsed(failed(bare, error), call)]


def _split(line: int, row: dict[str, Any], known: frozenset[str]) -> tuple[Request, dict[str, Any]]:
    """A request that holds what even a failed row keeps, and the fields that are left to read."""
    meta = {name: value for name, value in row.items() if name not in known}
    fields = {name: value for name, value in row.items() if name in known}
    return Request(line=line, id=row.get("id"), meta=meta), fields


def _prompt(row: dict[str, Any], reading: Reading, meta: dict[str, Any]) -> dict[str, Any]:
    if not has_prompt(row, reading):
        fields = [name for name, value in (row | meta).items() if value is not None]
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


def _options(row: dict[str, Any], reading: Reading, refused: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for name, value in row.items():
        if isinstance(value, str) and name not in TEXT_FIELDS:
            value = value.strip()
        # A table's empty cell is unset, like null.
        if value not in (None, "") and name not in (*PROMPT_FIELDS, reading.prompt_field):
            options[name] = value
    if "add_generation_prompt" in options and is_same(options.get("continue_final_message"), True):
        del options["add_generation_prompt"]  # vLLM wants it false then, and here it is
    for name in sorted(options.keys() & refused.keys()):
        if not is_same(options[name], refused[name]):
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


def _request(
    bare: Request, row: dict[str, Any], reading: Reading, refused: dict[str, Any]
) -> Request:
    fields = _prompt(row, reading, bare.meta) | _options(row, reading, refused)
    try:
        request = msgspec.convert(fields, Request, strict=False)
    except msgspec.ValidationError as error:
        raise RowError("invalid_request", explain(error)) from None
    request.line, request.meta = bare.line, bare.meta
    if request.prompt and not request.messages and (reading.chat or reading.system is not None):
        request.prompt, request.messages = None, [{"role": "user", "content": request.prompt}]
    messages = request.messages
    if messages and reading.system and usual_role(messages[0].get("role")) != "system":
        messages.insert(0, {"role": "system", "content": reading.system})
    return request
