"""Where rows come from: the `RowReader` that each format of input has, and that of JSONL."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from io import BufferedIOBase, BufferedReader
from typing import Any, cast

from ..errors import RowError, SetupError
from .json_lines import decode_object, filled_lines
from .spool import Spool
from .streams import OnRead, watched

ARRAY = "is a JSON array; save it with a name that ends in .json, or convert it with `jq -c '.[]'`"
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

    def reader_of(self, line: int) -> "RowReader":
        """The one that tells this row's fields, if the input is made of several."""
        return self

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
            "pretty-printed JSON), or be named .csv, .tsv or .parquet, and be named .gz if it is "
            "compressed"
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
