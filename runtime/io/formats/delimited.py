"""CSV and TSV, as spreadsheets save them. Every cell is text."""

import csv
from collections.abc import Iterable, Iterator
from io import BufferedIOBase, TextIOWrapper
from itertools import chain, islice
from typing import NamedTuple

import msgspec

from ...errors import SetupError, log
from ..json_lines import MOST_LINE_BYTES
from ..streams import OnRead, watched
from .tables import TableReader, check_names

DELIMITERS = ",;\t|"
UNDIVIDED = "\x1f"  # for one column: its spreadsheet may have left any of those unquoted
HEAD_LINES = 50  # among which the header is sought


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    cells: list[str]


class DelimitedReader(TableReader):
    def __init__(self, file: BufferedIOBase, name: str, wanted: frozenset[str]) -> None:
        """wanted: the columns that a prompt may be made from, by which the header is known"""
        self._file, self.name, self._wanted = file, name, wanted

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        csv.field_size_limit(MOST_LINE_BYTES)
        lines = self._lines(on_read)
        head = list(islice(lines, HEAD_LINES))
        if header := self._find_header(head):
            yield from enumerate(self._rows(header, chain(head[header.lines_above :], lines)), 1)

    def _lines(self, on_read: OnRead) -> Iterator[str]:
        """Any line end is read as a line feed, inside a cell too."""
        text = TextIOWrapper(watched(self._file, on_read), "utf-8-sig")
        try:
            while line := text.readline(MOST_LINE_BYTES + 1):
                if len(line) > MOST_LINE_BYTES:
                    raise SetupError(f"{self.name} has a line of over {MOST_LINE_BYTES >> 20} MiB")
                yield line
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 30, 0) : error.end + 10].decode(errors="replace")
            raise SetupError(
                f"{self.name} is not in UTF-8, at {near!r}; save it as UTF-8"
            ) from None

    def _find_header(self, head: list[str]) -> Header | None:
        """The first line that names a wanted column, if only titles are above it."""
        wanted, first, widest_above = {name.casefold() for name in self._wanted}, None, 0
        for above, line in enumerate(head):
            ways = [Header(above, x, _cells(head[above:], x)) for x in DELIMITERS]
            if not line.strip(f'{DELIMITERS}" \n') or line.casefold().startswith("sep="):
                continue
            header = max(ways, key=lambda x: (_names_any(x.cells, wanted), len(x.cells)))
            first, width = first or header, sum(map(bool, header.cells))
            if _names_any(header.cells, wanted) and widest_above < max(width, 2):
                if header is not first:
                    log.warning(
                        "%s: its header is line %d; the rest above is left out",
                        self.name,
                        above + 1,
                    )
                return header
            widest_above = max(widest_above, width if width > 1 else 0)
        return first

    def _rows(self, header: Header, lines: Iterable[str]) -> Iterator[bytes]:
        names, lines = self._names(header.cells), iter(lines)
        is_padded = f"{header.delimiter} " in (first := next(lines))
        delimiter = header.delimiter if len(names) > 1 else UNDIVIDED
        records = csv.reader(
            chain([first], lines), delimiter=delimiter, skipinitialspace=is_padded, strict=True
        )
        unnamed = [name for name, cell in zip(names, header.cells, strict=True) if not cell]
        read = 0  # lines, before the record at hand
        try:
            titles, read = next(records), records.line_num
            for cells in records:
                line, read = header.lines_above + read + 1, records.line_num
                if cells == titles:
                    log.warning("%s repeats its header at line %d; left out", self.name, line)
                elif any(map(str.strip, cells[len(names) :])):
                    yield msgspec.json.encode(
                        f"the row has {len(cells)} cells, but the header has {len(names)}; "
                        f"a cell that holds a {delimiter!r} must be in double quotes"
                    )
                elif any(map(str.strip, cells)):
                    row = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
                    for name in unnamed:
                        if not row[name]:
                            del row[name]
                    yield msgspec.json.encode(row)
        except csv.Error as error:
            raise SetupError(
                f"{self.name} has wrong quotes in the row at line {header.lines_above + read + 1} "
                f'({error}); a cell that begins with " must end with one, and double any inside'
            ) from None

    def _names(self, cells: list[str]) -> list[str]:
        """The columns that the job looks for are found in any letter case."""
        spellings = {name.casefold(): name for name in ("id", *self._wanted) if name not in cells}
        names = [
            cell if cell in self._wanted else spellings.get(cell.casefold(), cell or f"column_{at}")
            for at, cell in enumerate(cells, 1)
        ]
        check_names(self.name, names)
        return names


def _cells(lines: list[str], delimiter: str) -> list[str]:
    """Of the first record."""
    return [
        cell.strip() for cell in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    ]


def _names_any(cells: list[str], wanted: set[str]) -> bool:
    return not wanted.isdisjoint(map(str.casefold, cells))
