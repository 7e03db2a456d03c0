"""A temporary file of rows, which are all written before any is read."""

import struct
import tempfile

from .writing import close_quietly, writing_to

SIZE = struct.Struct("I")


class Spool:
    def __init__(self) -> None:
        with writing_to(None):
            self._file, self._end = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def append(self, row: bytes) -> int:
        """Returns its offset."""
        offset = self._end
        with writing_to(None):
            self._end += self._file.write(SIZE.pack(len(row)) + row)
        return offset

    def read(self, offset: int) -> bytes:
        with writing_to(None):  # the last rows may still be in the buffer
            self._file.seek(offset)
        [size] = SIZE.unpack(self._file.read(SIZE.size))
        return self._file.read(size)

    def close(self) -> None:
        close_quietly(self._file)
