"""A file of prompts. It is read twice: to know it as a whole, and then row by row."""

import codecs
import gzip
import hashlib
import json
import re
import sys
import tempfile
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from ..errors import RowError, SetupError
from ..requests.rows import Request, Result
from .batch_api import Call
from .reading import (
    MOST_LINE_BYTES,
    Parsed,
    Reading,
    decode_object,
    has_prompt,
    is_call,
    lacks_prompt,
    parse_row,
)

ARRAY = "is a JSON array, but must have one object a line; convert it with `jq -c '.[]'`"
PRETTY = "is pretty-printed JSON, but must have one object a line; convert it with `jq -c .`"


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
    """A path of None is standard input. What cannot be read twice is kept in a temporary file."""

    def __init__(
        self, path: Path | None, reading: Reading, limit: int | None, shard: Shard | None = None
    ) -> None:
        self.reading, self.limit, self.shard = reading, limit, shard
        self.row_flags = bytearray()  # for a shard: 1 for each line that has a row, of any shard
        self.name = str(path or "standard input")
        self._path = path
        self._checksums = array("I")  # of each row, to notice an edit between the two readings
        self._is_batch = False

    def __enter__(self) -> Self:
        with ExitStack() as files:
            self._file = self._open(files)
            digest = hashlib.sha256()
            for number, line in self._lines():
                digest.update(b"%d %b\n" % (number, line))
                self._checksums.append(zlib.crc32(line))
                if self.shard:
                    self.row_flags += bytes(number - 1 - len(self.row_flags)) + b"\1"
            self.digest = digest.hexdigest()
            if self._checksums:
                self._check_form()
            self._files = files.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def __len__(self) -> int:
        return len(self._own_rows)

    @property
    def is_cut_short(self) -> bool:
        return self.limit == len(self._checksums)

    @property
    def _own_rows(self) -> range:
        first, step = self.shard or (0, 1)
        return range(first, len(self._checksums), step)

    def rows(self, skips: Callable[[int], bool] = lambda line: False) -> Iterator[Parsed]:
        lines, own = self._lines(), self._own_rows
        for index, checksum in enumerate(self._checksums):
            number, line = next(lines, (0, b""))
            if zlib.crc32(line) != checksum or not number:
                raise SetupError(f"{self.name} was changed while the job ran; restore it to go on")
            if index in own and not skips(number):
                row, call = parse_row(number, line, self.reading)
                # Among Batch lines, one that cannot be read gets a Batch answer too.
                is_stray = self._is_batch and call is None and isinstance(row, Result)
                yield Parsed(row, Call() if is_stray else call)

    def _open(self, files: ExitStack) -> Any:
        path = self._path
        if path and path.is_dir():
            raise SetupError(f"{path} is a folder; give a JSONL file")
        if path and not path.exists():
            raise SetupError(f"{path} does not exist")
        file: Any = files.enter_context(open_rows(path)) if path else sys.stdin.buffer
        if path and path.is_file():
            return file
        spool, last = files.enter_context(tempfile.TemporaryFile()), 1  # noqa: SIM115
        for number, line in islice(filled_lines(file, self.name), self.limit):
            spool.write(b"\n" * (number - last) + line)
            last = number
        return spool

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return islice(filled_lines(self._file, self.name), self.limit)

    def _check_form(self) -> None:
        """One message for a file that is wrong as a whole, in place of an error for each row."""
        _, first = next(self._lines())
        if not (encoding := json.detect_encoding(first)).startswith("utf-8"):
            raise SetupError(f"{self.name} is in {encoding.upper()[:6]}; save it as UTF-8")
        # Some lines of these may look like rows.
        if re.match(rb"\[\s*(\{|$)", first) and not first.endswith(b"]"):
            raise SetupError(f"{self.name} {ARRAY}")
        if first == b"{":
            raise SetupError(f"{self.name} {PRETTY}")

        fields, first_error = None, None
        for number, line in self._lines():
            try:
                row = decode_object(number, line)
            except RowError as error:
                first_error = first_error or error
                continue
            self._is_batch = is_call(row, self.reading)
            if self._is_batch or has_prompt(row, self.reading):
                return
            fields = fields or [name for name in row if row[name] is not None]
        if fields is not None:
            found = lacks_prompt(fields, self.reading)
            raise SetupError(f"no row of {self.name} has a prompt: the first has {found}")
        if first.startswith(b"["):
            raise SetupError(f"{self.name} {ARRAY}")
        raise SetupError(
            f"{self.name} has no row: {first_error}. It must have one object a line (`jq -c .` "
            "converts pretty-printed JSON), and be named .gz if it is compressed"
        )


def open_rows(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def filled_lines(
    file: IO[bytes] | gzip.GzipFile, name: str, is_limited: bool = True
) -> Iterator[tuple[int, bytes]]:
    """Lines that are not blank, with their 1-based numbers. Only a line feed ends one.

    Of a line past the limit, only enough is kept to show that.
    """
    try:
        for number in count(1):
            if not (line := file.readline(MOST_LINE_BYTES + 1 if is_limited else -1)):
                return
            if is_limited and len(line) > MOST_LINE_BYTES and not line.endswith(b"\n"):
                while (rest := file.readline(1 << 20)) and not rest.endswith(b"\n"):
                    pass
                yield number, line
            elif line := line.removeprefix(codecs.BOM_UTF8).strip():
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SetupError(f"{name} is not a whole gzip file: {error}") from None


def read_all(path: Path | None, reading: Reading, limit: int | None) -> list[Request | Result]:
    with Source(path, reading, limit) as source:
        return [row for row, _ in source.rows()]
