"""Several files as one input."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ..readers import RowReader
from ..streams import OnRead


class SeveralReader(RowReader):
    """Lines count on from each file's last row. One file is open at a time."""

    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        open_file: Callable[[Path], AbstractContextManager[RowReader]],
    ) -> None:
        self.name, self._paths, self._open = name, paths, open_file
        self._readers: list[RowReader] = []
        self._lines_before: list[int] = []  # each of those

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        last = 0
        for path in self._paths:
            with self._open(path) as reader:
                self._readers.append(reader)
                self._lines_before.append(before := last)
                for line, row in reader.rows(on_read):
                    yield (last := before + line), row

    def reader_of(self, line: int) -> RowReader:
        return self._readers[bisect_left(self._lines_before, line) - 1]
