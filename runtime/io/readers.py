"""Where rows come from: one `RowReader` for each format of input."""

import gzip
import json
import re
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import Any, cast

from ..errors import RowError, SetupError
from .json_lines import decode_object, filled_lines
from .spool import Spool
from .streams import OnRead, watched

ARRAY = "is a JSON array, but must have one object a line; convert it with `jq -c '.[]'`"
PRETTY = "is pretty-printed JSON, but must have one object a line; convert it with `jq -c .`"


class RowReader(ABC):
    """Gives each row as bytes. The job knows its input by them, and decodes only those it runs."""

    name: str  # for messages
    has_options = True  # whether a field such as `temperature` is an option, or the user's data
    _spool: Spool | None = None

    @abstractmethod
    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        """Every row from the first, with its line. Lines rise from 1, and may leave gaps.

        It is called once, and raises SetupError for input that is wrong as a whole.
        """

    def fields(self, line: int, row: bytes) -> dict[str, Any]:
        """Raises RowError. Rows are JSON objects unless a reader says otherwise."""
        return decode_object(line, row)

    def why_no_rows(self, first: bytes, error: RowError) -> str:
        """For input of which no row can be decoded."""
        return f"has no row: {error}"

    def keep(self, row: bytes) -> int:
        """The latest row is wanted again. Most input cannot seek, so a temporary file takes it."""
        self._spool = self._spool or Spool()
        return self._spool.append(row)

    def kept(self, offset: int) -> bytes:
        assert self._spool, "the offset came from `keep`"
        return self._spool.read(offset)

    def close(self) -> None:
        if self._spool:
            self._spool.close()


class JsonlReader(RowReader):
    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self._file, self.name = file, name
        self._offset = 0  # from which the latest row is the first

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        file = watched(self._file, on_read)
        for line, row in filled_lines(file):
            if not self._offset:
                self._check_start(row)
            yield line, row
            self._offset = file.tell()

    def why_no_rows(self, first: bytes, error: RowError) -> str:
        if first.startswith(b"["):
            return ARRAY
        if b"}\r{" in first:
            return "ends its lines with carriage returns alone; convert it with `tr '\\r' '\\n'`"
        return (
            f"has no row: {error}. It must have one object a line (`jq -c .` converts "
            "pretty-printed JSON), and be named .gz if it is compressed"
        )

    def _check_start(self, first: bytes) -> None:
        if not (encoding := json.detect_encoding(first)).startswith("utf-8"):
            raise SetupError(f"{self.name} is in {encoding.upper()[:6]}; save it as UTF-8")
        # Some lines of these may look like rows.
        if re.match(rb"\[\s*(\{|$)", first) and not first.endswith(b"]"):
            raise SetupError(f"{self.name} {ARRAY}")
        if first == b"{":
            raise SetupError(f"{self.name} {PRETTY}")


class JsonlFileReader(JsonlReader):
    """For a file on disk, which keeps its rows itself."""

    def keep(self, row: bytes) -> int:
        return self._offset

    def kept(self, offset: int) -> bytes:
        self._file.seek(offset)
        return next(filled_lines(cast(BufferedReader, self._file)), (0, b""))[1]


class GzipReader(JsonlReader):
    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        self._file = gzip.GzipFile(fileobj=self._file, mode="rb")
        with gzip_failures(self.name):
            yield from super().rows(on_read)


READERS = {".gz": GzipReader}  # by the name's ending; any other is JSONL


@contextmanager
def open_reader(path: Path | None) -> Iterator[RowReader]:
    """A path of None is standard input."""
    if path and path.is_dir():
        raise SetupError(f"{path} is a folder; give a JSONL file")
    if path and not path.exists():
        raise SetupError(f"{path} does not exist")
    with ExitStack() as files:
        if path:
            usual = JsonlFileReader if path.is_file() else JsonlReader
            kind = READERS.get(path.suffix.lower(), usual)
            reader = kind(files.enter_context(path.open("rb")), str(path))
        else:
            reader = JsonlReader(cast(BufferedIOBase, sys.stdin.buffer), "standard input")
        yield files.enter_context(closing(reader))


@contextmanager
def gzip_failures(name: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SetupError(f"{name} is not a whole gzip file: {error}") from None
