"""From a reader's rows to requests: in full to run them, or at a glance to plan them."""

from typing import Any

from ..errors import RowError, SetupError
from ..requests.fields import LENGTH_FIELDS, USUAL
from ..requests.rows import Request, Result, failed
from .batch_api import Call
from .forms import PLAIN, Parsed
from .readers import RowReader
from .reading import Reading, has_prompt, is_call, lacks_prompt, parse_row

OTHER_LENGTHS = frozenset(LENGTH_FIELDS) - {"max_tokens"}


class RowParser:
    def __init__(self, reader: RowReader, reading: Reading) -> None:
        self._reader, self._reading = reader, reading
        self.dialect = USUAL  # until the job is known
        self._has_prompt = self._is_batch = False  # as the first row with a prompt tells
        self._names: list[str] | None = None  # of the first row that has fields
        self._why_no_rows = ""

    def parse(self, line: int, row: bytes) -> list[Parsed]:
        """One for each of its prompts, or one that says why it cannot run."""
        try:
            fields = self._reader.fields(line, row)
        except RowError as error:
            parts = [Parsed(failed(Request(line=line), error), PLAIN)]
        else:
            parts = parse_row(line, fields, self._reading, self._reader.has_options, self.dialect)
        if self._is_batch and parts[0].form is PLAIN and isinstance(parts[0].row, Result):
            return [Parsed(parts[0].row, Call())]  # among Batch lines it gets a Batch answer too
        return parts

    def glance(self, line: int, row: bytes) -> list[Request]:
        """For the first pass: the row's prompts and lengths, which may be unchecked."""
        try:
            fields = self._reader.fields(line, row)
        except RowError as error:
            self._why_no_rows = self._why_no_rows or self._reader.why_no_rows(row, error)
            return []
        has_options = self._reader.has_options
        if not self._has_prompt:
            self._is_batch = has_options and is_call(fields, self._reading)
            self._has_prompt = self._is_batch or has_prompt(fields, self._reading)
            self._names = self._names or [name for name in fields if fields[name] is not None]
        if request := _usual_request(fields, self._reading, fields if has_options else {}):
            return [request]
        parts = parse_row(line, fields, self._reading, has_options)
        return [part.row for part in parts if isinstance(part.row, Request)]

    def check(self) -> None:
        """After the first pass: one message for input that is wrong as a whole."""
        if self._has_prompt:
            return
        if self._names is None:
            raise SetupError(f"{self._reader.name} {self._why_no_rows}")
        found = lacks_prompt(self._names, self._reading)
        raise SetupError(f"no row of {self._reader.name} has a prompt: the first has {found}")


def _usual_request(
    fields: dict[str, Any], reading: Reading, options: dict[str, Any]
) -> Request | None:
    """Most rows have a text and perhaps two integers, and need no parsing for those."""
    text, most, n = fields.get(reading.prompt_field), options.get("max_tokens"), options.get("n")
    are_plain = isinstance(most, int | None) and isinstance(n, int | None)
    if not (text and isinstance(text, str) and are_plain and OTHER_LENGTHS.isdisjoint(options)):
        return None
    if not reading.chat and reading.system is None:
        return Request(prompt=text, max_tokens=most, n=n)
    system = [{"role": "system", "content": reading.system}] if reading.system else []
    return Request(messages=[*system, {"role": "user", "content": text}], max_tokens=most, n=n)
