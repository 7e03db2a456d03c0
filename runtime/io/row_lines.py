"""Which lines of the input have a row."""

import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain
from typing import Self

PIECE = 1 << 20


class RowLines:
    """Kept as runs of lines, so that neither rows nor blank lines take memory of their own."""

    def __init__(self) -> None:
        self._first_lines, self._first_rows = array("q"), array("q")  # of each run
        self._rows, self._next_line = 0, -1

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._runs())

    def add(self, line: int, rows: int = 1) -> None:
        """So many rows from `line` on, which follows all that were added before."""
        if line != self._next_line:
            self._first_lines.append(line)
            self._first_rows.append(self._rows)
        self._rows, self._next_line = self._rows + rows, line + rows

    def row_at(self, line: int) -> int | None:
        """Its place among the rows, from 0."""
        if (run := bisect_right(self._first_lines, line) - 1) < 0:
            return None
        row = self._first_rows[run] + line - self._first_lines[run]
        return row if row < self._end(run) else None

    def line_of(self, row: int) -> int:
        run = bisect_right(self._first_rows, row) - 1
        return self._first_lines[run] + row - self._first_rows[run]

    def packed(self) -> bytes:
        """As the stats store it: zlib of a byte for each line, 1 where it has a row."""
        packer, pieces, line = zlib.compressobj(), bytearray(), 1
        for run in self._runs():
            for flag, count in ((b"\0", run.start - line), (b"\1", len(run))):
                for done in range(0, count, PIECE):
                    pieces += packer.compress(flag * min(PIECE, count - done))
            line = run.stop
        return bytes(pieces + packer.flush())

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        """Raises zlib.error."""
        lines, unpacker, line = cls(), zlib.decompressobj(), 1
        while flags := unpacker.decompress(packed, PIECE):
            end, ended = 0, flags + b"\0"
            while (start := flags.find(1, end)) >= 0:
                end = ended.find(0, start)
                lines.add(line + start, end - start)
            packed, line = unpacker.unconsumed_tail, line + len(flags)
        if not unpacker.eof:
            raise zlib.error("it is cut short")
        return lines

    def _runs(self) -> Iterator[range]:
        for run, line in enumerate(self._first_lines):
            yield range(line, line + self._end(run) - self._first_rows[run])

    def _end(self, run: int) -> int:
        """The place of the row after its last."""
        return self._first_rows[run + 1] if run + 1 < len(self._first_rows) else self._rows
