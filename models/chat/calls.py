"""Reads tool calls out of a model's answer. What is cut off or malformed stays text."""

import ast
import json
import re
from functools import cache
from typing import Any, NamedTuple

from .formats import GEMMA_QUOTE, CallFormat
from .tools import Tools, property_of, types_of

SLOTS = {
    "$name": r'(?P<name>[^\n<>"{}\[\]]++)',
    "$key": r'(?P<key>[^\n<>"]++)',
    "$is_string": "(?P<is_string>true|false)",
}
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # some templates print these
SPACE = re.compile(r"\s*")
GEMMA_KEY = re.compile(r"([^:,{}\[\]<]+)(?=:)")
GEMMA_WORD = re.compile(r"[\w.+-]+")
JSON = json.JSONDecoder(strict=False)  # a model may write a line feed as it is


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Syntax(NamedTuple):
    """A format's texts as patterns."""

    start: re.Pattern[str]
    head: re.Pattern[str]
    tail: re.Pattern[str]
    separator: re.Pattern[str]
    closer: re.Pattern[str]
    pair: re.Pattern[str]


def extract_calls(text: str, form: CallFormat, tools: Tools) -> tuple[list[ToolCall], str]:
    """The calls, and the text around them."""
    syntax, calls, pieces = _syntax(form), [], []
    kept = at = 0
    while at < len(text) and (start := syntax.start.search(text, at)):
        end, before = start.end(), len(calls)
        following = end
        while found := _read_call(text, following, form, tools):
            call, end = found
            calls.append(call)
            following = _after(syntax.separator, text, end)
        if len(calls) > before:
            pieces.append(text[kept : start.start()])
            kept = end = _after(syntax.closer, text, end)
        at = max(end, start.start() + 1)
    return calls, "".join([*pieces, text[kept:]])


def value_markers(form: CallFormat) -> tuple[str, str]:
    """What begins the next argument, and what ends this one. A bare value can hold neither."""
    return form.pair.partition("$key")[0], form.pair.partition("$value")[2].strip()


@cache
def _syntax(form: CallFormat) -> Syntax:
    head, tail = re.split(r"\$arguments|\$object", form.call)
    head = form.any_head or _pattern(head)
    start = form.any_opener or _pattern(form.opener) or f"(?={head})"
    opener, closer = map(re.escape, value_markers(form))
    key = _pattern(form.pair.partition("$value")[0].rstrip())
    pair = rf"{key}(?P<value>(?>(?!{opener}|{closer}).)*+){closer}"
    others = map(_pattern, (tail, form.separator, form.closer))
    return Syntax(*(re.compile(part, re.DOTALL) for part in (start, head, *others, pair)))


def _pattern(written: str) -> str:
    """White space may come and go where the format has some, and between two markers."""
    parts = re.split(r"(\$\w+|\s+|(?<=[>\]])(?=[<\[]))", written)
    return "".join(
        SLOTS.get(part, r"\s*+") if index % 2 else re.escape(part)
        for index, part in enumerate(parts)
    )


def _read_call(text: str, at: int, form: CallFormat, tools: Tools) -> tuple[ToolCall, int] | None:
    syntax = _syntax(form)
    try:
        head = _expect(syntax.head, text, at)
        name, at = head.groupdict().get("name", "").strip(), _skip_space(text, head.end())
        if form.notation == "pairs":
            arguments, at = _read_pairs(text, at, form, tools.get(name, {}))
        elif form.notation == "gemma":
            arguments, at = _read_gemma(text, at)
        else:
            arguments, at = JSON.raw_decode(text, at)
        if "$object" in form.call:
            name, arguments = _unpack(arguments, form)
        end = _expect(syntax.tail, text, at).end() if syntax.tail.pattern else at
        is_name = name in tools or (not form.optional_mark and len(name.split()) == 1)
        if not (is_name and isinstance(arguments, dict)):
            return None
        call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        "".join(call).encode()  # an escape may spell half of a character
    except (ValueError, RecursionError):
        return None
    return call, end


def _unpack(call: Any, form: CallFormat) -> tuple[str, Any]:
    match call:
        case {"name": str(name), "arguments": given} | {"name": str(name), "parameters": given}:
            return name, JSON.decode(given) if isinstance(given, str) else given
        case {"name": str(name)} if not form.optional_mark and len(call) == 1:
            return name, {}
        case _:
            raise ValueError("not a call")


def _read_pairs(
    text: str, at: int, form: CallFormat, parameters: dict[str, Any]
) -> tuple[dict[str, Any], int]:
    arguments = {}
    while pair := _syntax(form).pair.match(text, _skip_space(text, at)):
        key, value, at = pair["key"].strip(), pair["value"], pair.end()
        if "\n$value\n" in form.pair:
            value = value.removeprefix("\n").removesuffix("\n")
        if said := pair.groupdict().get("is_string"):
            arguments[key] = value if said == "true" else JSON.decode(value)
        else:
            schema = property_of(parameters, key)
            arguments[key] = value if schema is None else _typed(value, schema, parameters)
    return arguments, at


def _typed(text: str, schema: Any, parameters: dict[str, Any]) -> Any:
    """A bare value is text, unless it reads as something else that its schema allows."""
    try:
        value = _read_bare(text.strip())
        json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        return text
    allowed = types_of(schema, parameters)
    return value if not isinstance(value, str) and type(value) in allowed else text


def _read_bare(text: str) -> Any:
    """JSON, or a value as Python prints it, which is how some templates show them."""
    try:
        return JSON.decode(text)
    except ValueError:
        if text in PYTHON_WORDS or text.startswith(("['", "{'", "[{'", "[True", "[False")):
            return ast.literal_eval(text)
        raise


def _read_gemma(text: str, at: int) -> tuple[Any, int]:
    """JSON, but with bare keys, and with strings between two tokens and without escapes."""
    at = _skip_space(text, at)
    if text.startswith(GEMMA_QUOTE, at):
        end = text.index(GEMMA_QUOTE, start := at + len(GEMMA_QUOTE))
        return text[start:end], end + len(GEMMA_QUOTE)
    if not text.startswith(("{", "["), at):
        word = GEMMA_WORD.match(text, at)
        if word and word[0] in PYTHON_WORDS:
            return PYTHON_WORDS[word[0]], word.end()
        return JSON.raw_decode(text, at)
    closer, items = "}" if text[at] == "{" else "]", []
    at = _skip_space(text, at + 1)
    while not text.startswith(closer, at):
        if items:
            at = _expect(re.compile(","), text, at).end()
        key, at = _read_gemma_key(text, at) if closer == "}" else ("", at)
        value, at = _read_gemma(text, at)
        items.append((key, value))
        at = _skip_space(text, at)
    return dict(items) if closer == "}" else [value for _, value in items], at + 1


def _read_gemma_key(text: str, at: int) -> tuple[str, int]:
    if text.startswith((GEMMA_QUOTE, '"'), _skip_space(text, at)):
        key, at = _read_gemma(text, at)
    else:
        found = _expect(GEMMA_KEY, text, at)
        key, at = found[1].strip(), found.end()
    return key, _expect(re.compile(":"), text, at).end()


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, _skip_space(text, at)):
        return found
    raise ValueError("not a call")


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    """Past the pattern, if it comes next."""
    found = pattern.match(text, _skip_space(text, at)) if pattern.pattern else None
    return found.end() if found and found[0] else at


def _skip_space(text: str, at: int) -> int:
    found = SPACE.match(text, at)
    return found.end() if found else at
