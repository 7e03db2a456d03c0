"""The progress file: a header that names the job, then a record for each finished row.

It is only appended to, so a crash can tear its last line and no other. Whoever holds its lock
holds the job's output.
"""

import fcntl
import os
import tempfile
import threading
from array import array
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from ..config.settings import Placement
from ..errors import SetupError
from ..requests.rows import Result, is_truncated, output_tokens
from .writing import sync_folder

FORMAT = 1
MAGIC = b'{"kind":"sparsegen progress",'
SYNC_EVERY_S = 1.0  # what a power cut can cost; a killed process loses nothing


class Header(Struct, tag_field="kind", tag="sparsegen progress"):
    format: int
    job: dict[str, Any] = {}


class Record(Struct):
    line: int
    failed: bool
    truncated: bool
    prompt_tokens: int
    output_tokens: int
    result: msgspec.Raw  # as it will stand in the result file


RECORDS = msgspec.json.Decoder(Record)
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError)


class Totals(Struct):
    rows: int = 0
    truncated_rows: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Progress:
    """With no path, an unnamed file that only puts the rows in order."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.job: dict[str, Any] | None = None  # the stored one, if any of its rows is stored
        self.resumed = Totals()
        self._file: BinaryIO = _open_locked(path) if path else tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q")  # by input line: where its record starts, or 0
        self._size = 0  # up to the end of the last whole line
        self._closing, self._syncing = threading.Event(), Future[None]()
        self._file.seek(0)
        start = self._file.read(len(MAGIC))
        # A header may be torn, or after a power cut all zeros.
        self.is_foreign = not MAGIC.startswith(start.rstrip(b"\0"))
        self._keeps = True  # until it is known to hold no row

    def load(self) -> None:
        """Take in the stored rows. One that failed is tried again: more capacity may mend it."""
        self._file.seek(0)
        if self.is_foreign or not (first := self._file.readline()).endswith(b"\n"):
            self._keeps = self.is_foreign
            return
        try:
            header = msgspec.json.decode(first, type=Header)
        except UNREADABLE:
            header = None
        if header is None or header.format != FORMAT:
            self.is_foreign = True
            return
        self._size = len(first)
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            # A power cut can leave holes. Their rows are generated again.
            with suppress(*UNREADABLE):
                self._resume(RECORDS.decode(line))
            self._size += len(line)
        self._keeps = self.resumed.rows > 0
        self.job = header.job if self._keeps else None

    def is_of(self, job: dict[str, Any]) -> bool:
        return self.job is not None and not changed_settings(self.job, job)

    def begin(self, job: dict[str, Any]) -> None:
        """Go on with the stored rows if they are this job's, and else drop them."""
        if not self.is_of(job):
            self.resumed, self._offsets = Totals(), array("q")
            self._size, self._keeps = 0, False
        self.job = job
        self._file.truncate(self._size)
        self._file.seek(self._size)
        if not self._size:
            self._write(Header(FORMAT, job))
        if self.path:
            os.fsync(self._file.fileno())
            sync_folder(self.path)
            thread = ThreadPoolExecutor(1)
            self._syncing = thread.submit(self._keep_syncing)
            thread.shutdown(wait=False)

    def has(self, line: int) -> bool:
        return line < len(self._offsets) and self._offsets[line] > 0

    def append(self, result: Result, encoded: bytes) -> None:
        if self._syncing.done():
            self._syncing.result()  # it has failed
        self._keeps = True
        self._note(result.line)
        counts = is_truncated(result), result.prompt_tokens, output_tokens(result)
        self._write(Record(result.line, result.error is not None, *counts, msgspec.Raw(encoded)))

    def in_order(self) -> Iterator[bytes]:
        for offset in filter(None, self._offsets):
            self._file.seek(offset)
            yield bytes(RECORDS.decode(self._file.readline()).result) + b"\n"

    def discard(self) -> None:
        self._keeps = False

    def close(self) -> None:
        self._closing.set()
        if self._syncing.running():
            self._syncing.exception()  # waits
        if self.path and not self._keeps:
            self.path.unlink(missing_ok=True)
        with suppress(OSError):  # a write that failed, and was reported, is tried once more
            self._file.close()

    def _resume(self, record: Record) -> None:
        if not (record.failed or self.has(record.line)):
            self._note(record.line)
            self.resumed.rows += 1
            self.resumed.truncated_rows += record.truncated
            self.resumed.prompt_tokens += record.prompt_tokens
            self.resumed.output_tokens += record.output_tokens

    def _note(self, line: int) -> None:
        self._offsets.frombytes(bytes(8 * max(line + 1 - len(self._offsets), 0)))
        self._offsets[line] = self._size

    def _write(self, entry: Header | Record) -> None:
        self._size += self._file.write(msgspec.json.encode(entry) + b"\n")
        self._file.flush()

    def _keep_syncing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(SYNC_EVERY_S)
            os.fsync(self._file.fileno())


def changed_settings(stored: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    """With their stored values. One that only one side has is of another mode, or is newer."""
    # A job that says nothing of FP8 or of a shard was run without it.
    stored = Placement().precision | {"shard": None} | stored
    return {name: value for name, value in stored.items() if job.get(name, value) != value}


def _open_locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise SetupError(
                f"another run is writing {path.with_suffix('')}; wait for it, or change -o"
            ) from None
        # The last holder may have removed the file between our opening and our locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
