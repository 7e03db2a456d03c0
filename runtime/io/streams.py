"""Reading long files: a word now and then on how far it has got."""

import time
from collections.abc import Callable
from io import BufferedIOBase, BufferedReader, RawIOBase
from typing import Any

from ..errors import log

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
