"""Where results go: one `ResultWriter` for each format of output."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from .json_lines import filled_lines
from .readers import gzip_failures
from .streams import unwatched, watched


class ResultWriter(ABC):
    """Results come and go as JSON objects, one for each row, as the progress file keeps them."""

    @abstractmethod
    def write(self, file: BinaryIO, results: Iterable[bytes]) -> None:
        """A whole job's, in order. The same results must give the same bytes."""

    @abstractmethod
    def read(self, path: Path) -> Generator[bytes, None, None]:
        """What was written, for merging shards."""


class JsonlWriter(ResultWriter):
    def write(self, file: BinaryIO, results: Iterable[bytes]) -> None:
        file.writelines(result + b"\n" for result in results)

    def read(self, path: Path) -> Generator[bytes, None, None]:
        with path.open("rb") as file:
            yield from _lines(file)


class GzipWriter(ResultWriter):
    def write(self, file: BinaryIO, results: Iterable[bytes]) -> None:
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            packed.writelines(result + b"\n" for result in results)

    def read(self, path: Path) -> Generator[bytes, None, None]:
        with gzip_failures(path), gzip.open(path) as file:
            yield from _lines(file)


WRITERS = {".gz": GzipWriter}  # by the name's ending; any other is JSONL


def writer_for(path: Path | None) -> ResultWriter:
    return WRITERS.get(path.suffix.lower() if path else "", JsonlWriter)()


def _lines(file: BufferedIOBase) -> Iterator[bytes]:
    return (line for _, line in filled_lines(watched(file, unwatched), is_limited=False))
