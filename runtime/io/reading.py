"""From a row's fields to its requests."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import RowError
from ..requests.fields import PROMPT_FIELDS, USUAL, Dialect, Names, converted, is_same, options_of
from ..requests.rows import Request, failed, usual_role
from .batch_api import Call, body_of, prompts_of
from .forms import PLAIN, PROMPT_STRIDE, Parsed

NO_OPTIONS = Names(frozenset(["id", *PROMPT_FIELDS]), {})


@dataclass(frozen=True)
class Reading:
    """How to take a row's prompt."""

    prompt_field: str = "prompt"
    chat: bool = False
    system: str | None = None


def parse_row(
    line: int,
    row: dict[str, Any],
    reading: Reading,
    has_options: bool = True,
    dialect: Dialect = USUAL,
) -> list[Parsed]:
    """One for each of its prompts, or one that says why it cannot run."""
    if has_options and is_call(row, reading):
        return _parse_call(line, row, replace(reading, prompt_field="prompt"), dialect)
    names = dialect.row_with_tools if row.get("tools") else dialect.row
    known, refused = names if has_options else NO_OPTIONS
    request, fields = _split(line, row, known | {reading.prompt_field})
    try:
        return [Parsed(_request(request, fields, reading, refused), PLAIN)]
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


def _parse_call(line: int, row: dict[str, Any], reading: Reading, dialect: Dialect) -> list[Parsed]:
    call, bare, names = Call.of(row), Request(line=line), dialect.body
    try:
        bare, fields = _split(line, body_of(row), names.options)
        if call.model in dialect.adapters:
            fields["lora_name"] = fields.get("lora_name") or call.model
        echoes = not call.is_chat and is_same(fields.get("echo"), True)
        if echoes:
            del fields["echo"]
        prompts = [fields.get("prompt")] if call.is_chat else prompts_of(fields.get("prompt"))
        requests = [
            _request(bare, fields | {"prompt": prompt}, reading, names.refused)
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


def _request(
    bare: Request, row: dict[str, Any], reading: Reading, refused: dict[str, Any]
) -> Request:
    prompt = _prompt(row, reading, bare.meta)
    request = converted(prompt | options_of(row, refused, reading.prompt_field))
    request.line, request.meta = bare.line, bare.meta
    if request.prompt and not request.messages and (reading.chat or reading.system is not None):
        request.prompt, request.messages = None, [{"role": "user", "content": request.prompt}]
    messages = request.messages
    if messages and reading.system and usual_role(messages[0].get("role")) != "system":
        messages.insert(0, {"role": "system", "content": reading.system})
    return request
