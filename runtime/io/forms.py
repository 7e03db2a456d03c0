"""The form of a row, plain or OpenAI Batch, which decides the form of its result."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec.structs import asdict

from ..requests.rows import Request, Result

if TYPE_CHECKING:
    from ...models.model import Outline

FAILURE_FIELDS = ("id", "line", "error")
# An engine tells requests apart by `line`, so a row's kth prompt goes by line + k * PROMPT_STRIDE.
PROMPT_STRIDE = 1 << 48


class Form(Protocol):
    @property
    def prompts(self) -> int:
        """How many requests the row makes."""
        ...

    def answer(self, results: list[Result], model: "Outline") -> dict[str, Any]:
        """The row's entry in the result file, from a result for each prompt."""
        ...


class PlainForm:
    prompts = 1

    def answer(self, results: list[Result], model: "Outline") -> dict[str, Any]:
        [result] = results
        fields = asdict(result)
        if result.error:
            meta = {"meta": result.meta} if result.meta else {}
            return {name: fields[name] for name in FAILURE_FIELDS} | meta
        return {name: value for name, value in fields.items() if value is not None}


PLAIN = PlainForm()


class Parsed(NamedTuple):
    row: Request | Result  # the result says why there is no request
    form: Form


def input_line(row: Request | Result) -> int:
    return (row.line or 0) % PROMPT_STRIDE
