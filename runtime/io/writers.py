"""Where results go: one `ResultWriter` for each format of output."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from ..errors import log
from .formats.tables import require
from .json_lines import filled_lines
from .names import ending_of
from .streams import gzip_failures, unwatched, watched

Results = Callable[[], Iterable[bytes]]  # a writer may need more than one pass


class ResultWriter(ABC):
    """Results come and go as JSON objects, one for each row, as the progress file keeps them."""

    @abstractmethod
    def write(self, file: BinaryIO, results: Results) -> None:
        """A whole job's, in order. The same results must give the same bytes."""

    @abstractmethod
    def read(self, path: Path) -> Generator[bytes, None, None]:
        """What was written, for merging shards and revising a job."""


class JsonlWriter(ResultWriter):
    def write(self, file: BinaryIO, results: Results) -> None:
        file.writelines(result + b"\n" for result in results())

    def read(self, path: Path) -> Generator[bytes, None, None]:
        with path.open("rb") as file:
            yield from _lines(file)


class GzipWriter(ResultWriter):
    def write(self, file: BinaryIO, results: Results) -> None:
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            packed.writelines(result + b"\n" for result in results())

    def read(self, path: Path) -> Generator[bytes, None, None]:
        with gzip_failures(path), gzip.open(path) as file:
            yield from _lines(file)


def check_ending(path: Path) -> None:
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "parquet", "Parquet")
    elif (ending := ending_of(path)) not in ("", ".jsonl", ".ndjson"):
        log.warning(
            "%s will hold JSONL, not %s; gen writes .jsonl, .jsonl.gz and .parquet", path, ending
        )


def writer_for(path: Path | None) -> ResultWriter:
    ending = path.suffix.lower() if path else ""
    if ending != ".parquet":
        return GzipWriter() if ending == ".gz" else JsonlWriter()
    require("pyarrow", "parquet", "Parquet")
    from .formats.parquet_results import ParquetWriter

    return ParquetWriter()


def read_results(path: Path) -> Generator[bytes, None, None]:
    """The first release wrote JSONL under any name."""
    with path.open("rb") as file:
        is_jsonl = file.read(1) in (b"{", b"")
    return (JsonlWriter() if is_jsonl else writer_for(path)).read(path)


def _lines(file: BufferedIOBase) -> Iterator[bytes]:
    return (line for _, line in filled_lines(watched(file, unwatched), is_limited=False))
