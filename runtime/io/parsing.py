"""From a reader's rows to requests: in full to run them, or at a glance to plan them."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..errors import RowError, SetupError, log
from ..requests.fields import LENGTH_FIELDS, USUAL, decoded_tools
from ..requests.rows import Request, Result, failed
from .batch_api import Call
from .conversations import read_cells, read_sharegpt
from .forms import PLAIN, Parsed
from .readers import RowReader
from .reading import Reading, has_prompt, is_call, lacks_prompt, parse_row

if TYPE_CHECKING:
    from .row_template import RowTemplate

OTHER_LENGTHS = frozenset(LENGTH_FIELDS) - {"max_tokens"}
# Where columns are data, these are still likelier to be meant as options.
LIKELY_OPTIONS = frozenset([*LENGTH_FIELDS, "top_p", "top_k", "response_format"])


class RowParser:
    def __init__(self, reader: RowReader, reading: Reading, template: "RowTemplate | None") -> None:
        self._reader, self._reading, self._template = reader, reading, template
        self.dialect = USUAL  # until the job is known
        self._has_prompt = self._is_batch = False  # as the first row with a prompt tells
        self._why_no_prompt = self._why_no_rows = ""  # of the first row with fields, and without

    def has_options(self, line: int) -> bool:
        return not self._template and self._reader.reader_of(line).has_options

    def parse(self, line: int, row: bytes) -> list[Parsed]:
        """One for each of its prompts, or one that says why it cannot run."""
        try:
            parts = self._parse(line, self._fields(line, row))
        except RowError as error:
            parts = [Parsed(failed(Request(line=line), error), PLAIN)]
        if self._is_batch and parts[0].form is PLAIN and isinstance(parts[0].row, Result):
            return [Parsed(parts[0].row, Call())]  # among Batch lines it gets a Batch answer too
        return parts

    def glance(self, line: int, row: bytes) -> list[Request]:
        """For the first pass: the row's prompts and lengths, which may be unchecked."""
        try:
            fields = self._fields(line, row)
        except RowError as error:
            reader = self._reader.reader_of(line)
            self._why_no_rows = self._why_no_rows or reader.why_no_rows(row, error)
            return []
        if not self._has_prompt:
            self._look_for_prompt(line, fields)
        options = fields if self.has_options(line) else {}
        if not self._template and (request := _usual_request(fields, self._reading, options)):
            return [request]
        return [part.row for part in self._parse(line, fields) if isinstance(part.row, Request)]

    def check(self) -> None:
        """After the first pass: one message for input that is wrong as a whole."""
        if self._has_prompt:
            return
        if self._why_no_prompt:
            raise SetupError(f"no row of {self._reader.name} has a prompt: {self._why_no_prompt}")
        raise SetupError(f"{self._reader.name} {self._why_no_rows}")

    def _fields(self, line: int, row: bytes) -> dict[str, Any]:
        reader = self._reader.reader_of(line)
        fields = reader.fields(line, row)
        if not reader.has_options and fields.get("id") == "":  # an empty cell
            fields["id"] = None
        if not self._template:
            if not reader.has_options:
                read_cells(fields, self._reading)
            read_sharegpt(fields, self._reading)
        return fields

    def _parse(self, line: int, fields: dict[str, Any]) -> list[Parsed]:
        if not self._template:
            return parse_row(line, fields, self._reading, self.has_options(line), self.dialect)
        meta = {name: value for name, value in fields.items() if name != "id"}
        try:
            made = {"id": fields.get("id"), "prompt": self._template.render(fields)}
        except RowError as error:
            return [
                Parsed(failed(Request(line=line, id=fields.get("id"), meta=meta), error), PLAIN)
            ]
        [parsed] = parse_row(line, made, self._reading, has_options=False)
        parsed.row.meta = meta
        return [parsed]

    def _look_for_prompt(self, line: int, fields: dict[str, Any]) -> None:
        if self._template:
            [(row, _)] = self._parse(line, fields)
            error = row.error if isinstance(row, Result) else None
            self._has_prompt, why = not error, f"in the first, {error and error.message}"
        else:
            self._is_batch = self.has_options(line) and is_call(fields, self._reading)
            self._has_prompt = self._is_batch or has_prompt(fields, self._reading)
            names = [name for name in fields if fields[name] is not None]
            why = f"the first has {lacks_prompt(names, self._reading)}"
        self._why_no_prompt = self._why_no_prompt or why
        if self._has_prompt and not self.has_options(line):
            for name in sorted(LIKELY_OPTIONS & fields.keys()):
                log.warning("the column %r is data, and is only copied to meta; use the flag", name)


def _usual_request(
    fields: dict[str, Any], reading: Reading, options: dict[str, Any]
) -> Request | None:
    """Most rows have a prompt and perhaps two integers, and need no parsing for those."""
    text, most, n = fields.get(reading.prompt_field), options.get("max_tokens"), options.get("n")
    are_plain = isinstance(most, int | None) and isinstance(n, int | None)
    if not (are_plain and OTHER_LENGTHS.isdisjoint(options)):
        return None
    request = Request(max_tokens=most, n=n, lora_name=options.get("lora_name"))
    request.chat_template_kwargs = options.get("chat_template_kwargs")
    if tools := options.get("tools"):
        with suppress(RowError):  # the row fails when it is parsed
            request.tools = decoded_tools(tools)
    if text is None and reading.prompt_field == "prompt" and not reading.system:
        request.messages = fields.get("messages")
        request.prompt_token_ids = fields.get("prompt_token_ids")
    elif isinstance(text, str) and (reading.chat or reading.system is not None):
        system = [{"role": "system", "content": reading.system}] if reading.system else []
        request.messages = [*system, {"role": "user", "content": text}]
    elif isinstance(text, str):
        request.prompt = text
    return request if request.prompt or request.messages or request.prompt_token_ids else None
