"""A job's input. It is read twice: to know it as a whole, and then row by row."""

import hashlib
import re
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import RowError, SetupError, log
from ..requests.rows import Request, Result, failed
from .batch_api import Call
from .forms import PLAIN, Parsed
from .readers import RowReader, open_reader
from .reading import Reading, has_prompt, is_call, lacks_prompt, parse_row
from .row_lines import RowLines
from .row_warnings import RowWarnings
from .streams import ReadingNotices


class Shard(NamedTuple):
    """Every `total`th row, from row `number` on. Blank lines are no rows."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not found or int(found[1]) >= int(found[2]):
            raise SetupError(f"--shard takes I/N with I from 0 to N - 1, and not {text!r}")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"


class Source:
    """The rows that a job takes from a reader. Making one is the first pass."""

    def __init__(
        self, reader: RowReader, reading: Reading, limit: int | None, shard: Shard | None = None
    ) -> None:
        self.reading, self.limit, self.shard = reading, limit, shard
        self.lines = RowLines()  # of all shards
        self.warnings = RowWarnings()
        self._reader, self.name = reader, reader.name
        self._checksums = array("I")  # of each row, to notice an edit between the two passes
        digest, first_look = hashlib.sha256(), _FirstLook(reader, reading)
        for line, row in islice(reader.rows(ReadingNotices(reader.name)), limit):
            digest.update(b"%d %b\n" % (line, row))
            self._checksums.append(zlib.crc32(row))
            self.lines.add(line)
            if not first_look.has_prompt:
                first_look.take(line, row)
        if self.lines:
            first_look.check()
        elif limit != 0:
            log.warning("%s has no rows", reader.name)
        self.digest, self._is_batch = digest.hexdigest(), first_look.is_batch
        first, step = shard or (0, 1)
        self._own_rows = range(first, len(self.lines), step)

    def __len__(self) -> int:
        return len(self._own_rows)

    @property
    def is_cut_short(self) -> bool:
        return self.limit == len(self.lines)

    def place_of(self, line: int) -> int | None:
        """Among this job's rows, from 0. None if the line has no row, or another shard's."""
        row = self.lines.row_at(line)
        return None if row is None or row not in self._own_rows else self._own_rows.index(row)

    def rows(
        self, skips: Callable[[int], bool] = lambda place: False, is_awaited: bool = False
    ) -> Iterator[Parsed]:
        """A row with several prompts comes once for each. `skips` is given a row's place.

        Unless the user waits for the whole pass, it tells its progress only when no row comes.
        """
        notices = ReadingNotices(self.name)
        rows, own = self._reader.rows(notices), self._own_rows
        for index, checksum in enumerate(self._checksums):
            line, row = next(rows, (0, b""))
            if zlib.crc32(row) != checksum or self.lines.row_at(line) != index:
                raise SetupError(f"{self.name} was changed while the job ran; restore it to go on")
            if index in own and not skips(own.index(index)):
                for parsed in self._parse(line, row):
                    self.warnings.check(parsed)
                    yield parsed
                if not is_awaited:
                    notices.put_off()

    def _parse(self, line: int, row: bytes) -> list[Parsed]:
        try:
            fields = self._reader.fields(line, row)
        except RowError as error:
            parts = [Parsed(failed(Request(line=line), error), PLAIN)]
        else:
            parts = parse_row(line, fields, self.reading, self._reader.has_options)
        if self._is_batch and parts[0].form is PLAIN and isinstance(parts[0].row, Result):
            return [Parsed(parts[0].row, Call())]  # among Batch lines it gets a Batch answer too
        return parts


class _FirstLook:
    """One message for input that is wrong as a whole, in place of an error for each row."""

    def __init__(self, reader: RowReader, reading: Reading) -> None:
        self._reader, self._reading = reader, reading
        self.has_prompt = self.is_batch = False
        self._names: list[str] | None = None  # of the first row that has fields
        self._why_no_rows = ""

    def take(self, line: int, row: bytes) -> None:
        try:
            fields = self._reader.fields(line, row)
        except RowError as error:
            self._why_no_rows = self._why_no_rows or self._reader.why_no_rows(row, error)
            return
        self.is_batch = self._reader.has_options and is_call(fields, self._reading)
        self.has_prompt = self.is_batch or has_prompt(fields, self._reading)
        self._names = self._names or [name for name in fields if fields[name] is not None]

    def check(self) -> None:
        if self.has_prompt:
            return
        if self._names is None:
            raise SetupError(f"{self._reader.name} {self._why_no_rows}")
        found = lacks_prompt(self._names, self._reading)
        raise SetupError(f"no row of {self._reader.name} has a prompt: the first has {found}")


def read_all(path: Path | None, reading: Reading, limit: int | None) -> list[Request | Result]:
    with open_reader(path) as reader:
        return [row for row, _ in Source(reader, reading, limit).rows()]
