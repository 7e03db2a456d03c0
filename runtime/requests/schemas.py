"""Limits on a JSON schema, for what llguidance's own do not stop from crashing or hanging it."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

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


def check_schema(schema: dict[str, Any], size: int) -> None:
    """Raises ValueError past a limit. size: of its JSON, in bytes"""
    _check(size, MOST_BYTES, "bytes")
    parts = list(_objects(schema))
    refs = {ref for part in parts if isinstance(ref := part.get("$ref"), str)}
    _check(len(refs), MOST_REFS, "different values of $ref")
    patterns = sum(_length(part.get("patternProperties")) for part in parts)
    _check(patterns, MOST_PATTERN_PROPERTIES, "patternProperties")
    targets = {ref: _target(schema, ref) for ref in refs}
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


def _target(schema: dict[str, Any], ref: str) -> Any:
    """What a JSON pointer names, or None."""
    part: Any = schema
    for step in unquote(ref.partition("#")[2]).split("/")[1:]:
        if isinstance(part, list):
            part = part[int(step)] if step.isdecimal() and int(step) < len(part) else None
        elif isinstance(part, dict):
            part = part.get(step.replace("~1", "/").replace("~0", "~"))
    return part


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | list | dict) else 0


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"the schema has more than {most:,} {what}")
