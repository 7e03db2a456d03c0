"""What a row's answer is held to, from `response_format` or `structured_outputs`."""

from typing import Any, Literal, NamedTuple

import msgspec

from ...models.chat.formats import CallFormat
from ..config.settings import Sampling
from ..errors import RowError

KINDS = ("json", "regex", "choice", "grammar", "json_object")


class Constraint(NamedTuple):
    field: str  # that asked for it, and the code of its errors
    kind: Literal["json", "regex", "choice", "grammar"]
    source: bytes  # the schema, pattern, choices or grammar, as JSON


class Calls(NamedTuple):
    form: CallFormat
    tools: bytes  # the schemas of their parameters by name, as JSON
    is_parallel: bool


class Answer(NamedTuple):
    """All that decides a grammar: a constrained answer, calls of tools, or either."""

    constraint: Constraint | None
    calls: Calls | None = None
    opener: str = ""  # before a constrained answer
    has_gap: bool = False  # line feeds may come first, as they do after reasoning

    @property
    def field(self) -> str:
        return self.constraint.field if self.constraint else "tool_choice"


def constraint_of(sampling: Sampling) -> Constraint | None:
    """Raises RowError for one that is malformed."""
    asked = {name: value for name, value in sampling.structured_outputs.items() if _is_set(value)}
    if sampling.response_format and sampling.response_format.get("type") != "text":
        if asked:
            message = "give response_format or structured_outputs, not both"
            raise RowError("invalid_request", message)
        return _constraint("response_format", "json", _schema(sampling.response_format))
    return _structured(asked) if asked else None


def refusal(field: str, cause: str) -> RowError:
    return RowError(field, f"{field}: " + " ".join(cause.splitlines())[:500])


def _is_set(value: Any) -> bool:
    """vLLM's own objects are saved with null or false for all that is not asked for."""
    return value is not None and value is not False


def _structured(asked: dict[str, Any]) -> Constraint:
    field = "structured_outputs"
    asked.pop("disable_any_whitespace", None)  # it always is
    if unknown := asked.keys() - KINDS:
        raise refusal(field, f"{min(unknown)!r} is not supported; give one of {', '.join(KINDS)}")
    match [*asked.items()]:
        case [("json_object", True)]:
            return _constraint(field, "json", {"type": "object"})
        case [("json", str(text))]:
            try:
                schema = msgspec.json.decode(text, type=dict)
            except ValueError as error:
                raise refusal(field, f"the schema is no JSON object: {error}") from None
            return _constraint(field, "json", schema)
        case [("json", dict(schema))]:
            return _constraint(field, "json", schema)
        case [("regex" | "grammar" as kind, str(text))] if text:
            return _constraint(field, kind, text)
        case [("choice", [*texts])] if texts and all(isinstance(t, str) and t for t in texts):
            return _constraint(field, "choice", texts)
        case _:
            raise refusal(
                field,
                "give exactly one of json (a schema), regex or grammar (a text), and choice "
                "(a list of texts); none of the texts may be empty",
            )


def _schema(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"} if response_format.get("schema") is None:
            return {"type": "object"}
        case _:
            raise refusal(
                "response_format",
                'give {"type": "json_object"} or '
                '{"type": "json_schema", "json_schema": {"schema": {...}}}',
            )


def _constraint(field: str, kind: Any, source: Any) -> Constraint:
    return Constraint(field, kind, msgspec.json.encode(source))
