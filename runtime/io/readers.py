"""Where rows come from: one `RowReader` for each format of input."""

import gzip
import json
import re
import struct
import sys
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast

from ..errors import RowError, SetupError
from .json_lines import decode_object, filled_lines
from .streams import OnRead, watched
from .writing import close_quietly, writing_to

ARRAY = "is a JSON array, but must have one object a line; convert it with `jq -c '.[]'`"
PRETTY = "is pretty-printed JSON, but must have one object a line; convert it with `jq -c .`"


class RowReader(ABC):
    """Gives each row as bytes. The job knows its input by them, and decodes only those it runs."""

    name: str  # for messages
    has_options = True  # whether a field such as `temperature` is an option, or the user's data

    @abstractmethod
    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        """Every row from the first, with its line. Lines rise from 1, and may leave gaps.

        It is called once for each pass, and raises SetupError for input that is wrong as a whole.
        """

    def fields(self, line: int, row: bytes) -> dict[str, Any]:
        """Raises RowError. Rows are JSON objects unless a reader says otherwise."""
        return decode_object(line, row)

    def why_no_rows(self, first: bytes, error: RowError) -> str:
        """For input of which no row can be decoded."""
        return f"has no row: {error}"


class JsonlReader(RowReader):
    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self._file, self.name = file, name
        self._is_begun = False  # standard input is read from where it stands, and only once

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        lines = filled_lines(watched(self._from_start(), on_read))
        if first := next(lines, None):
            self._check_start(first[1])
            yield first
            yield from lines

    def why_no_rows(self, first: bytes, error: RowError) -> str:
        if first.startswith(b"["):
            return ARRAY
        if b"}\r{" in first:
            return "ends its lines with carriage returns alone; convert it with `tr '\\r' '\\n'`"
        return (
            f"has no row: {error}. It must have one object a line (`jq -c .` converts "
            "pretty-printed JSON), and be named .gz if it is compressed"
        )

    def _from_start(self) -> BufferedIOBase:
        if self._is_begun:
            self._file.seek(0)
        self._is_begun = True
        return self._file

    def _check_start(self, first: bytes) -> None:
        if not (encoding := json.detect_encoding(first)).startswith("utf-8"):
            raise SetupError(f"{self.name} is in {encoding.upper()[:6]}; save it as UTF-8")
        # Some lines of these may look like rows.
        if re.match(rb"\[\s*(\{|$)", first) and not first.endswith(b"]"):
            raise SetupError(f"{self.name} {ARRAY}")
        if first == b"{":
            raise SetupError(f"{self.name} {PRETTY}")


class GzipReader(JsonlReader):
    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        with gzip_failures(self.name):
            yield from super().rows(on_read)

    def _from_start(self) -> BufferedIOBase:
        return gzip.GzipFile(fileobj=super()._from_start(), mode="rb")


class SpooledReader(RowReader):
    """For input that can be read only once. The rows of the first pass wait in a temporary file."""

    _HEAD = struct.Struct("QQ")  # a row's line and size

    def __init__(self, reader: RowReader, spool: BufferedIOBase) -> None:
        self._reader, self._spool, self._is_filled = reader, spool, False
        self.name, self.has_options = reader.name, reader.has_options

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        if self._is_filled:
            self._spool.seek(0)
            while head := self._spool.read(self._HEAD.size):
                line, size = self._HEAD.unpack(head)
                on_read(size)
                yield line, self._spool.read(size)
            return
        self._is_filled = True
        for line, row in self._reader.rows(on_read):
            with writing_to(None):
                self._spool.write(self._HEAD.pack(line, len(row)) + row)
                self._spool.flush()
            yield line, row

    def fields(self, line: int, row: bytes) -> dict[str, Any]:
        return self._reader.fields(line, row)

    def why_no_rows(self, first: bytes, error: RowError) -> str:
        return self._reader.why_no_rows(first, error)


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
            kind = READERS.get(path.suffix.lower(), JsonlReader)
            reader = kind(files.enter_context(path.open("rb")), str(path))
        else:
            reader = JsonlReader(cast(BufferedIOBase, sys.stdin.buffer), "standard input")
        if not (path and path.is_file()):
            files.callback(close_quietly, spool := tempfile.TemporaryFile())  # noqa: SIM115
            reader = SpooledReader(reader, spool)
        yield reader


@contextmanager
def gzip_failures(name: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SetupError(f"{name} is not a whole gzip file: {error}") from None
