"""A job's input. It is read through to know it as a whole, and then row by row, in any order."""

import hashlib
import re
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice
from pathlib import Path
from typing import NamedTuple, Self

from ..config.settings import Sampling
from ..errors import SetupError, log
from ..requests.fields import Dialect
from ..requests.rows import Request, Result
from .forms import Parsed
from .parsing import RowParser
from .planning import Planner
from .readers import RowReader, open_reader
from .reading import Reading
from .row_lines import RowLines
from .row_warnings import RowWarnings
from .streams import OnRead, ReadingNotices, unwatched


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
    ) -> None:
        """Without a planner, the rows can be had only as they come."""
        self.reading, self.limit, self.shard = reading, limit, shard
        self.lines = RowLines()  # of all shards
        self.warnings = RowWarnings()
        self._reader, self.name, self._parser = reader, reader.name, RowParser(reader, reading)
        self._planner, self._plan = planner, None
        # For each of its own rows: where the reader keeps it, and a way to notice an edit.
        self._offsets, self._checksums = array("q"), array("I")
        digest, (first, step) = hashlib.sha256(), shard or (0, 1)
        rows = islice(reader.rows(ReadingNotices(reader.name)), limit)
        for index, (line, row) in enumerate(rows):
            digest.update(b"%d %b\n" % (line, row))
            self.lines.add(line)
            if index % step == first:
                self._offsets.append(reader.keep(row))
                self._checksums.append(zlib.crc32(row))
            requests = self._parser.glance(line, row)
            if planner:
                planner.add(requests)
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

    def read_as(self, dialect: Dialect) -> None:
        self._parser.dialect = dialect

    def plan(self, sampling: Sampling, context: int, reorders: bool) -> None:
        """From now on, `rows` gives planned requests, in the order in which they should run."""
        assert self._planner, "it is planned once, from the first pass"
        self._plan, self._planner = self._planner.finish(sampling, context, reorders), None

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
            for parsed in self._parser.parse(self.lines.line_of(own[place]), row):
                self.warnings.check(parsed)
                if plan and isinstance(parsed.row, Request):
                    parsed = Parsed(plan.planned(own[place], parsed.row), parsed.form)
                yield parsed


def read_all(path: Path | None, reading: Reading, limit: int | None) -> list[Request | Result]:
    with open_reader(path) as reader:
        return [row for row, _ in Source(reader, reading, limit).rows()]
