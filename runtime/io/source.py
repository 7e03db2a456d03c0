"""A job's input. It is read through to know it as a whole, and then row by row, in any order."""

import hashlib
import re
import zlib
from array import array
from collections.abc import Callable, Collection, Iterator
from itertools import filterfalse, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from ..config.settings import Sampling
from ..errors import SetupError, log
from ..requests.fields import Dialect
from ..requests.rows import Request, Result
from .conversations import prompt_fields
from .forms import Parsed
from .inputs import Input, open_reader
from .parsing import RowParser
from .planning import Planner
from .readers import RowReader
from .reading import Reading
from .row_lines import RowLines
from .row_warnings import RowWarnings
from .streams import OnRead, ReadingNotices, unwatched

if TYPE_CHECKING:
    from .row_template import RowTemplate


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
        self,
        reader: RowReader,
        reading: Reading,
        limit: int | None,
        shard: Shard | None = None,
        planner: Planner | None = None,
        template: "RowTemplate | None" = None,
        earlier: Collection[str] = (),
    ) -> None:
        """planner: without one, the rows can be had only as they come
        earlier: the digests of inputs that this one may extend
        """
        self.reading, self.limit, self.shard, self.template = reading, limit, shard, template
        self.begins_with = {hashlib.sha256().hexdigest()}  # the empty input, and any of those
        self.lines = RowLines()  # of all shards
        self.warnings = RowWarnings()
        self._reader, self.name = reader, reader.name
        self._parser = RowParser(reader, reading, template)
        self._planner, self._plan = planner, None
        # For each of its own rows: where the reader keeps it, and a way to notice an edit.
        self._offsets, self._checksums = array("q"), array("I")
        digest, (first, step) = hashlib.sha256(), shard or (0, 1)
        rows = islice(reader.rows(ReadingNotices(reader.name)), limit)
        for index, (line, row) in enumerate(rows):
            kind = b"" if reader.reader_of(line).has_options else b"table "
            digest.update(b"%d %b%b\n" % (line, kind, row))
            if earlier and (so_far := digest.hexdigest()) in earlier:
                self.begins_with.add(so_far)
            self.lines.add(line)
            if index % step == first:
                self._offsets.append(reader.keep(row))
                self._checksums.append(zlib.crc32(row))
            requests = self._parser.glance(line, row)
            if planner:
                planner.add(requests)
        self.has_preambles = bool(planner and planner.has_preambles)
        if self.lines:
            self._parser.check()
        elif limit != 0:
            log.warning("%s has no rows", reader.name)
        self.digest, self._own_rows = digest.hexdigest(), range(first, len(self.lines), step)

    def __len__(self) -> int:
        return len(self._own_rows)

    @property
    def is_cut_short(self) -> bool:
        return self.limit == len(self.lines)

    def place_of(self, line: int) -> int | None:
        """Among this job's rows, from 0. None if the line has no row, or another shard's."""
        row = self.lines.row_at(line)
        return None if row is None or row not in self._own_rows else self._own_rows.index(row)

    def checksum_at(self, line: int) -> int | None:
        place = self.place_of(line)
        return None if place is None else self._checksums[place]

    def read_as(self, dialect: Dialect) -> None:
        self._parser.dialect = dialect

    def plan(
        self, sampling: Sampling, context: int, reorders: bool, counts_preambles: bool = True
    ) -> None:
        """From now on, `rows` gives planned requests, in the order in which they should run."""
        assert self._planner, "it is planned once, from the first pass"
        self._plan = self._planner.finish(sampling, context, reorders, counts_preambles)
        self._planner = None

    def rows(
        self, skips: Callable[[int], bool] = lambda place: False, on_read: OnRead = unwatched
    ) -> Iterator[Parsed]:
        """A row with several prompts comes once for each. `skips` is given a row's place."""
        plan, own = self._plan, self._own_rows
        for place in filterfalse(skips, plan.order(own) if plan else range(len(own))):
            row = self._reader.kept(self._offsets[place])
            if zlib.crc32(row) != self._checksums[place]:
                raise SetupError(f"{self.name} was changed while the job ran; restore it to go on")
            on_read(len(row))
            for parsed in self._parser.parse(line := self.lines.line_of(own[place]), row):
                if self._parser.has_options(line):
                    self.warnings.check(parsed)
                self.warnings.check_adapter(parsed.row)
                if plan and isinstance(parsed.row, Request):
                    parsed = Parsed(plan.planned(own[place], parsed.row), parsed.form)
                yield parsed


def read_all(path: Path | None, reading: Reading, limit: int | None) -> list[Request | Result]:
    source = Input.of(path) if path else Input.of()
    with open_reader(source, frozenset(prompt_fields(reading))) as reader:
        return [row for row, _ in Source(reader, reading, limit).rows()]
