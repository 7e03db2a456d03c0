"""A job from a file of prompts to a file of results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..stats import Stats
from .reading import Reading, check_input, filled_lines, parse_row
from .rows import Request, Result
from .writing import ResultWriter, check_output

if TYPE_CHECKING:
    from ..engine import Engine


class FileJob:
    """A path of None is the standard stream. Paths are checked at once, before a model loads."""

    def __init__(
        self,
        source: Path | None,
        output: Path | None,
        *,
        reading: Reading,
        limit: int | None,
        overwrite: bool,
    ) -> None:
        if source:
            check_input(source)
        if output:
            check_output(output, source, overwrite)
        self.output = output
        self._source = source
        self._reading = reading
        self._limit = limit

    def count_rows(self) -> int | None:
        """None for a pipe, which can be read only once."""
        is_file = self._source and self._source.is_file()
        return sum(1 for _ in self._lines()) if is_file else None

    def rows(self) -> Iterator[Request | Result]:
        return (parse_row(number, line, self._reading) for number, line in self._lines())

    def run(self, engine: "Engine", on_result: Callable[[Result], None]) -> Stats:
        unreadable = 0

        def save(result: Result) -> None:
            writer.add(result)
            on_result(result)

        def requests() -> Iterator[Request]:
            nonlocal unreadable
            for row in self.rows():
                if isinstance(row, Request):
                    yield row
                else:
                    unreadable += 1
                    save(row)

        with closing(ResultWriter(self.output)) as writer:
            for result in engine.generate(requests()):
                save(result)
            stats = engine.stats
            stats.rows += unreadable
            stats.failed_rows += unreadable
            writer.finish(stats)
        return stats

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        with self._source.open("rb") if self._source else nullcontext(sys.stdin.buffer) as file:
            yield from islice(filled_lines(file), self._limit)
