"""Grammars in llguidance's dialect of Lark: an answer's frame, and tool calls in any format."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from ...models.chat.calls import value_markers
from ...models.chat.formats import GEMMA_QUOTE, CallFormat
from ...models.chat.tools import Tools, alternatives, listed_values

Grammar = dict[str, Any]  # one of llguidance's list of grammars
NO_ARGUMENTS = {"type": "object", "properties": {}}
MOST_RULES = 20_000
ANY_TYPES = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]


class Lark:
    """Collects rules. Its methods return expressions."""

    def __init__(self, special: dict[str, int], of_schema: Callable[[Any], Grammar]) -> None:
        """special: the tokens that no text in a grammar matches, so they go by their ids"""
        self._special, self.of_schema = special, of_schema
        longest_first = sorted(special, key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._parts: dict[str, tuple[str, Grammar]] = {}

    def grammars(self, start: str) -> list[Grammar]:
        rules = "".join(f"{name}: {body}\n" for name, body in self._rules.items())
        parts = [grammar | {"name": name} for name, grammar in self._parts.values()]
        return [{"lark_grammar": f"start: {start}\n{rules}"}, *parts]

    def text(self, text: str) -> str:
        parts = enumerate(self._specials.split(text))
        written = (
            f"<[{self._special[part]}]>" if index % 2 else literal(part)
            for index, part in parts
            if part
        )
        return " ".join(written) or '""'

    def rule(self, body: str = "", prefix: str = "rule") -> str:
        if len(self._rules) == MOST_RULES:
            raise ValueError(f"the tools need more than {MOST_RULES:,} rules of grammar")
        self._rules[name := f"{prefix}_{len(self._rules)}"] = body
        return name

    def define(self, name: str, options: list[str]) -> str:
        if not options:
            raise ValueError("a parameter's schema allows no value that the format can write")
        self._rules[name] = " | ".join(options)
        return name

    def either(self, options: list[str]) -> str:
        return self.define(self.rule(), options)

    def part(self, grammar: Grammar) -> str:
        key = json.dumps(grammar)
        return "@" + self._parts.setdefault(key, (f"part_{len(self._parts)}", grammar))[0]

    def string(self, schema: dict[str, Any], banned: tuple[str, ...], ending: str) -> str:
        """Text with no quotes or escapes, and then `ending`."""
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        terms = [f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"]
        if pattern := schema.get("pattern"):
            before, after = ("" if anchor else "(?s:.*)" for anchor in _anchors(pattern))
            terms.append(f"/{before}(?:{regex_to_lark(pattern, 'dw')}){after}/")
        terms += [f"~(/(?s:.*)/ {json.dumps(text)} /(?s:.*)/)" for text in banned]
        # The lexer never goes back, so the text of the ending must be part of the same lexeme.
        spelled = self._specials.split(ending)[0]
        lexeme = self.rule(f"({' & '.join(terms)}) {self.text(spelled)}", "TEXT")
        return f"{lexeme} {self.text(ending.removeprefix(spelled))}"

    def members(self, members: list[tuple[str, bool]], separator: str) -> str:
        """In their order. Each comes with whether it is required."""
        first = later = '""'  # from a member on, if none stands before it and if one does
        for member, is_required in reversed(members):
            taken = f"{member} {later}"
            first = self.either([taken] if is_required else [taken, first])
            taken = f"{self.text(separator)} {taken}"
            later = self.either([taken] if is_required else [taken, later])
        return first


def literal(text: str) -> str:
    """As in JSON, but llguidance takes no bare DEL either."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def calls_grammar(lark: Lark, form: CallFormat, tools: Tools, is_parallel: bool) -> str:
    """One or more calls of these tools. Raises ValueError for a schema that it cannot follow."""
    calls = []
    for name, parameters in tools.items():
        if "$object" in form.call:
            before, after = form.call.split("$object")
            quoted = json.dumps(name, ensure_ascii=False)
            head, tail = f'{before}{{"name": {quoted}, "{form.arguments_key}": ', "}" + after
        else:
            head, tail = (part.replace("$name", name) for part in form.call.split("$arguments"))
        arguments = _Arguments(lark, form, _closed(parameters)).expression()
        calls.append(f"{lark.text(head)} {arguments} {lark.text(tail)}")
    call = lark.either(calls)
    # The lexer never goes back, so a separator must not be the start of a longer lexeme.
    closer = " ".join(map(lark.text, re.split("(\n)", form.closer)))
    more = f"({lark.text(form.separator)} {call})*" if is_parallel and form.is_parallel else ""
    return f"{lark.text(form.opener)} {call} {more} {closer}"


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but those that it lists, unless it says so."""
    if parameters and "properties" not in parameters:
        return {"type": "object"} | parameters
    return {"additionalProperties": False} | NO_ARGUMENTS | parameters


def _anchors(pattern: str) -> tuple[bool, bool]:
    return pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")


class _Arguments:
    """One tool's. llguidance follows a schema only in JSON, so other notations are spelled out."""

    def __init__(self, lark: Lark, form: CallFormat, parameters: dict[str, Any]) -> None:
        self._lark, self._form, self._root = lark, form, parameters
        self._gemma_rules: dict[int, str] = {}

    def expression(self) -> str:
        lark, root = self._lark, self._root
        if self._form.notation == "json":
            return lark.part(lark.of_schema(root))
        if self._form.notation == "gemma":
            return self._gemma(root)
        options = [self._members(option, self._pair, "") for option in alternatives(root, root)]
        return lark.either(options)

    def _members(
        self, schema: dict[str, Any], member: Callable[[str, Any], str], separator: str
    ) -> str:
        required = schema.get("required") or []
        if not isinstance(properties := schema.get("properties") or {}, dict):
            raise ValueError("a schema's properties must be a JSON object")
        properties = properties | {key: True for key in required if key not in properties}
        # Gemma's template sorts the keys, so that is the order that the model knows.
        keys = sorted(properties, key=str.lower) if self._form.notation == "gemma" else properties
        members = [(member(key, properties[key]), key in required) for key in keys]
        return self._lark.members(members, separator)

    def _json(self, schema: dict[str, Any]) -> str:
        """The part keeps the definitions that its references may name."""
        shared = {key: self._root[key] for key in ("$defs", "definitions") if key in self._root}
        is_scalar = schema.get("type") in ("integer", "number", "boolean", "null")
        return self._lark.part(self._lark.of_schema(schema if is_scalar else shared | schema))

    def _pair(self, key: str, schema: Any) -> str:
        lark, (before, after), options = self._lark, self._form.pair.split("$value"), []
        as_text, as_json = (
            lark.text(before.replace("$is_string", word).replace("$key", key))
            for word in ("true", "false")
        )
        ending = after.rstrip()
        for option in alternatives(schema, self._root):
            if (values := listed_values(option)) is not None:
                options += [
                    f"{as_text} {lark.text(value + ending)}"
                    if isinstance(value, str)
                    else f"{as_json} {lark.text(json.dumps(value) + ending)}"
                    for value in values
                ]
                continue
            kind = option.get("type")
            if kind in ("string", None):
                options.append(
                    f"{as_text} {lark.string(option, value_markers(self._form), ending)}"
                )
            if kind == "boolean" and as_text == as_json:  # as some templates print them
                options += [f"{as_json} {lark.text(word + ending)}" for word in ("True", "False")]
            if kind not in ("string", None) or (kind is None and as_text != as_json):
                options.append(f"{as_json} {self._json(option)} {lark.text(ending)}")
        return f"{lark.either(options)} {lark.text(after.removeprefix(ending))}"

    def _gemma(self, schema: Any) -> str:
        """A schema may refer to itself, so its rule has a name before it has a body."""
        if id(schema) not in self._gemma_rules:
            name = self._gemma_rules[id(schema)] = self._lark.rule()
            options = alternatives(schema, self._root)
            self._lark.define(name, [form for part in options for form in self._gemma_forms(part)])
        return self._gemma_rules[id(schema)]

    def _gemma_forms(self, schema: dict[str, Any]) -> list[str]:
        lark = self._lark
        if (values := listed_values(schema)) is not None:
            return [lark.text(_gemma_text(value)) for value in values]
        match schema.get("type") or ("object" if "properties" in schema else None):
            case None:
                return [self._gemma(option) for option in ANY_TYPES]
            case "string":
                text = lark.string(schema, (GEMMA_QUOTE,), GEMMA_QUOTE)
                return [f"{lark.text(GEMMA_QUOTE)} {text}"]
            case "array":
                return ['"[" ' + self._gemma_items(schema) + ' "]"']
            case "object" if "properties" in schema or "required" in schema:
                return ['"{" ' + self._members(schema, self._gemma_member, ",") + ' "}"']
            case "object" if schema.get("additionalProperties") is False:
                return ['"{}"']
            case "object":
                member = f"/[A-Za-z0-9_]+:/ {self._gemma(schema.get('additionalProperties', True))}"
                return [f'"{{" ({member} ("," {member})*)? "}}"']
            case _:
                return [self._json(schema)]

    def _gemma_member(self, key: str, schema: Any) -> str:
        return f"{self._lark.text(key + ':')} {self._gemma(schema)}"

    def _gemma_items(self, schema: dict[str, Any]) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        item = self._gemma(schema.get("items", True))
        if most in (0, 1):
            items = item if most else '""'
        else:
            limits = f"{max(least - 1, 0)},{'' if most is None else int(most) - 1}"
            items = f'{item} ("," {item}){{{limits}}}'
        return items if least else f"({items})?"


def _gemma_text(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_text, value)) + "]"
    return json.dumps(value)
