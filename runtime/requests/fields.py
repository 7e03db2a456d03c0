"""From the fields of a row, in a file or in a dict, to the options of a request."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from ..config.settings import explain
from ..config.spellings import plain
from ..errors import RowError
from .rows import Request

Asked = Request | str | dict  # what a program may give an engine
PLAIN_TYPES = frozenset([type(None), bool, int, float, str, list, dict])
FIELDS = frozenset(Request.__struct_fields__) - {"line", "meta"}
PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
LENGTH_FIELDS = ("max_tokens", "max_new_tokens", "max_completion_tokens")
GUIDED_FIELDS = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
# White space counts in these.
TEXT_FIELDS = ("id", "prompt", "stop", "guided_regex", "chat_template")
TOOL_FIELDS = frozenset(["tool_choice", "parallel_tool_calls"])  # options only beside tools
BODY_FIELDS = frozenset(["reasoning_effort", "chat_template"])  # a data set may have its own

# These fail their row, unless they have this value, at which they do nothing.
REFUSED: dict[str, Any] = {
    "add_generation_prompt": True,
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "use_beam_search": False,
}
# In a plain row these names may be a data set's own, so they are refused only in a Batch body.
REFUSED_IN_BODY: dict[str, Any] = REFUSED | {
    "audio": None,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "moderation": None,
    "score_continuations": None,  # the answer has no place for scores
    "stream": False,
    "suffix": None,
    "verbosity": None,
    "web_search_options": None,
}


class Names(NamedTuple):
    """Which of a row's fields are options. The others are the user's data."""

    options: frozenset[str]
    refused: dict[str, Any]


class Dialect(NamedTuple):
    row: Names
    row_with_tools: Names
    body: Names  # of a Batch line
    adapters: frozenset[str] = frozenset()  # that a body's `model` may name, as in vLLM


_ALL = FIELDS.union(LENGTH_FIELDS, GUIDED_FIELDS, REFUSED, ["top_logprobs"])
USUAL = Dialect(
    row=Names(_ALL - BODY_FIELDS - TOOL_FIELDS, REFUSED),
    row_with_tools=Names(_ALL - BODY_FIELDS, REFUSED),
    body=Names(_ALL.union(REFUSED_IN_BODY), REFUSED_IN_BODY),
)
WITH_TOOLS = USUAL._replace(row=USUAL.row_with_tools)  # of a job that gives all rows tools

# A job that was begun in format 1 reads its rows to the end as it did then.
_DATA_THEN = {
    *("thinking_token_budget", "add_special_tokens", "truncation_side", "lora_name"),
    *("return_prompt_token_ids", "parallel_tool_calls", "chat_template", "score_continuations"),
}
_REFUSED_THEN = dict.fromkeys([*GUIDED_FIELDS, "structured_outputs"]) | {
    "echo": False,
    "skip_special_tokens": True,
    "tools": [],
}
_ROW_THEN = Names(USUAL.row.options - _DATA_THEN, REFUSED | _REFUSED_THEN)
_BODY_THEN = Names(
    USUAL.body.options - _DATA_THEN,
    REFUSED_IN_BODY | _REFUSED_THEN | {"reasoning_effort": None, "tool_choice": "none"},
)
OF_FORMAT_1 = Dialect(_ROW_THEN, _ROW_THEN, _BODY_THEN)


def options_of(row: dict[str, Any], refused: dict[str, Any], prompt_field: str) -> dict[str, Any]:
    """Of a row's known fields, by the names of `Request`. Raises RowError."""
    options = {}
    for name, value in row.items():
        if isinstance(value, str) and name not in TEXT_FIELDS:
            value = value.strip()
        # A table's empty cell is unset, like null.
        if value not in (None, "") and name not in (*PROMPT_FIELDS, prompt_field):
            options[name] = value
    if not options:
        return options
    if "add_generation_prompt" in options and is_same(options.get("continue_final_message"), True):
        del options["add_generation_prompt"]  # vLLM wants it false then, and here it is
    for name in sorted(options.keys() & refused.keys()):
        if not is_same(options.pop(name), refused[name]):
            raise RowError("unsupported", _unsupported(name))
    if lengths := [_whole(name, options[name]) for name in LENGTH_FIELDS if name in options]:
        if len(set(lengths)) > 1:
            raise RowError("invalid_request", "max_tokens is given twice, with different values")
        options["max_tokens"] = lengths[0]
    options["logprobs"] = _logprobs(options.get("logprobs"), options.get("top_logprobs"))
    if guided := [name for name in GUIDED_FIELDS if name in options]:
        if "structured_outputs" in options:
            raise RowError("invalid_request", f"give {guided[0]} or structured_outputs, not both")
        options["structured_outputs"] = {n.removeprefix("guided_"): options[n] for n in guided}
    if "tools" in options:
        options["tools"] = decoded_tools(options["tools"])
    return {name: value for name, value in options.items() if name in FIELDS}


def decoded_tools(tools: Any) -> Any:
    """Data sets keep them as JSON in a text. Raises RowError."""
    try:
        return msgspec.json.decode(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError) as error:
        raise RowError("invalid_request", f"tools: {error}") from None


def converted(fields: dict[str, Any]) -> Request:
    try:
        return msgspec.convert(fields, Request, strict=False)
    except msgspec.ValidationError as error:
        raise RowError("invalid_request", explain(error)) from None


def data_of(row: dict[Any, Any]) -> dict[Any, Any]:
    """Of a dict that a program gave: its `meta`, and its fields that are no options."""
    meta = row.get("meta")
    known = _ALL.union(["line", "meta"] if isinstance(meta, dict) else ["line"])
    data = {name: value for name, value in row.items() if name not in known}
    return meta | data if isinstance(meta, dict) else data


def as_request(given: Asked) -> Request:
    """A text is a prompt, and a dict is read like a row of a file. Raises RowError."""
    if isinstance(given, Request):
        if PLAIN_TYPES.issuperset(map(type, astuple(given))):
            return given
        return replace(given, **{name: plain(getattr(given, name)) for name in (*FIELDS, "line")})
    if isinstance(given, str):
        return Request(prompt=str(given))
    if not isinstance(given, dict):
        message = f"expected a Request, a text or a dict, got {type(given).__name__}"
        raise RowError("invalid_request", message)
    known = {name: plain(value) for name, value in given.items() if name in _ALL or name == "line"}
    prompt = {name: known[name] for name in (*PROMPT_FIELDS, "line") if name in known}
    request = converted(prompt | options_of(known, REFUSED, "prompt"))
    request.meta = data_of(given)
    return request


def is_same(value: Any, usual: Any) -> bool:
    """A number or a boolean may come in a string."""
    return value == usual or str(value).strip().lower() == str(usual).lower()


def _unsupported(name: str) -> str:
    if name == "score_continuations":
        return f"{name} is not supported in a Batch line; give it in a plain row"
    if name in REFUSED_IN_BODY:
        return f"{name} is not supported; remove it from the row"
    return f"{name} was not supported when this job began; start it again with --overwrite"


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
