"""Reading long files: a word now and then on how far it has got."""

import gzip
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader, BytesIO, RawIOBase
from typing import Any

from ..errors import SetupError, log

FIRST_NOTICE_S, NOTICE_EVERY_S = 2.0, 10.0
BUFFER_BYTES = 1 << 16

OnRead = Callable[[int], None]  # told the size of each piece that is read


class ReadingNotices:
    """An `OnRead` for a pass that the user waits for. A quick pass says nothing."""

    def __init__(self, name: object) -> None:
        self._name, self._size = name, 0
        self._due = time.monotonic() + FIRST_NOTICE_S

    def __call__(self, size: int) -> None:
        self._size += size
        if (now := time.monotonic()) >= self._due:
            self._due = now + NOTICE_EVERY_S
            log.info("Reading %s: %s MB so far", self._name, f"{self._size / 1e6:,.0f}")


def unwatched(size: int) -> None:
    """An `OnRead` for a pass that nobody waits for."""


def watched(file: BufferedIOBase, on_read: OnRead) -> BufferedReader:
    """Its `tell` counts from where `file` stands now. Closing it leaves `file` open."""
    return BufferedReader(_Watched(file, on_read), BUFFER_BYTES)


def with_head(file: BufferedIOBase, name: str) -> tuple[bytes, BufferedReader]:
    """The start of a file that may not seek, and the file as it was before that was read."""
    with gzip_failures(name):
        head = file.read(BUFFER_BYTES)
    return head, BufferedReader(_Replayed(head, file, name))


@contextmanager
def gzip_failures(name: object) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SetupError(f"{name} is not a whole gzip file: {error}") from None


class _Replayed(RawIOBase):
    def __init__(self, head: bytes, file: BufferedIOBase, name: str) -> None:
        self._head, self._file, self._name = BytesIO(head), file, name

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._head.readinto(buffer):
            return size
        self._head = BytesIO()  # a job may have thousands of files
        with gzip_failures(self._name):
            return self._file.readinto1(buffer)


class _Watched(RawIOBase):
    def __init__(self, file: BufferedIOBase, on_read: OnRead) -> None:
        self._file, self._on_read, self._size = file, on_read, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def readinto(self, buffer: Any) -> int:
        self._on_read(size := self._file.readinto1(buffer))
        self._size += size
        return size
