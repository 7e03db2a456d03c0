"""Limits on a constraint, for what llguidance's own do not stop from crashing or hanging it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ...models.chat.tools import target_of

MOST_BYTES = 1 << 20
MOST_REFS = 1000  # different ones
# Compiling takes time with the square of each of these, or worse.
LONGEST = {
    "pattern": 20_000,
    "enum": 20_000,
    "anyOf": 5000,
    "oneOf": 5000,
    "prefixItems": 5000,
    "properties": 5000,
    "required": 5000,
}
MOST_PATTERN_PROPERTIES = 256  # in all
# Each pattern that is merged with others doubles the time. These keywords may hold one.
MOST_MERGED, MOST_MERGED_WITH_PATTERNS = 256, 16
HOLDS_PATTERNS = {
    *("pattern", "patternProperties", "properties", "additionalProperties"),
    *("items", "prefixItems", "anyOf", "oneOf"),
}
MOST_GRAMMAR_CHARACTERS, MOST_GRAMMAR_RULES = 20_000, 500
# A Lark grammar's parts that matter here, and the strings, patterns and comments that hide them.
LARK_PARTS = re.compile(r'%json\s*+|&|"(?>\\.|[^"\\\n])*+"|(?://|#).*+|/(?>\\.|[^/\\])++/')
LARK_RULE = re.compile(r"^[ \t]*+[?!]?[\w-]++[^:\n\"/|]*+:", re.MULTILINE)


def check_pattern(pattern: str) -> None:
    _check(len(pattern), LONGEST["pattern"], "characters", "pattern")


def check_choices(choices: list[str], size: int) -> None:
    _check(len(choices), LONGEST["enum"], "entries", "list")
    _check(size, MOST_BYTES, "bytes", "list")


def check_grammar(grammar: str) -> None:
    """As it was given, in Lark or GBNF."""
    _check(len(grammar), MOST_GRAMMAR_CHARACTERS, "characters", "grammar")


def check_lark(grammar: str) -> None:
    _check(len(LARK_RULE.findall(grammar)), MOST_GRAMMAR_RULES, "rules", "grammar")
    at, intersections, schemas = 0, 0, []
    while part := LARK_PARTS.search(grammar, at):
        at, intersections = part.end(), intersections + (part[0] == "&")
        if part[0].startswith("%json"):
            schema, at = json.JSONDecoder().raw_decode(grammar, at)
            schemas.append(schema)
    _check(intersections, MOST_MERGED_WITH_PATTERNS - 1, "uses of &", "grammar")
    check_schemas(schemas, len(grammar))


def check_schemas(schemas: list[Any], size: int) -> None:
    """Of one grammar. size: of all their JSON"""
    for schema in schemas:
        check_schema(schema, size)


def check_schema(schema: dict[str, Any], size: int) -> None:
    """Raises ValueError past a limit, as all these do. size: of its JSON, in bytes"""
    _check(size, MOST_BYTES, "bytes")
    parts = list(_objects(schema))
    refs = {ref for part in parts if isinstance(ref := part.get("$ref"), str)}
    _check(len(refs), MOST_REFS, "different values of $ref")
    patterns = sum(_length(part.get("patternProperties")) for part in parts)
    _check(patterns, MOST_PATTERN_PROPERTIES, "patternProperties")
    targets = {ref: target_of(schema, ref) for ref in refs}
    for part in parts:
        for keyword in part.keys() & LONGEST.keys():
            unit = "characters" if keyword == "pattern" else "entries"
            _check(_length(part[keyword]), LONGEST[keyword], f"{unit} in one {keyword}")
        if "allOf" in part or ("$ref" in part and part.keys() & HOLDS_PATTERNS):
            _check_merged(part, targets)


def _check_merged(schema: dict[str, Any], targets: dict[str, Any]) -> None:
    """Counts the schemas that one value must meet at once."""
    merged, pending = {}, [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, dict) and id(part) not in merged:
            merged[id(part)] = part
            if isinstance(ref := part.get("$ref"), str):
                pending.append(targets[ref])
            if isinstance(members := part.get("allOf"), list):
                pending += members
        _check(len(merged) + len(pending), MOST_MERGED, "schemas merged by allOf or $ref")
    with_patterns = sum(bool(part.keys() & HOLDS_PATTERNS) for part in merged.values())
    what = "schemas with patterns or subschemas merged by allOf or $ref"
    _check(with_patterns, MOST_MERGED_WITH_PATTERNS, what)


def _objects(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    pending: list[Any] = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | list | dict) else 0


def _check(count: int, most: int, what: str, whole: str = "schema") -> None:
    if count > most:
        raise ValueError(f"the {whole} has more than {most:,} {what}")
