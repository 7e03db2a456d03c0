"""A JSON array, cut into its items without holding it all."""

import codecs
import re
from collections.abc import Iterator
from io import BufferedIOBase

from ...errors import SetupError
from ..json_lines import MOST_LINE_BYTES
from ..readers import RowReader
from ..streams import BUFFER_BYTES, OnRead, watched

# Each passes over all that cannot end an item. It stops at a string that is not whole yet.
_STRING = rb'"(?>[^"\\]++|\\.)*+"'
_BETWEEN_ITEMS = re.compile(rb'(?>[^"\[\]{},]++|%b)*+' % _STRING, re.DOTALL)
_IN_ITEM = re.compile(rb'(?>[^"\[\]{}]++|%b)*+' % _STRING, re.DOTALL)


class JsonArrayReader(RowReader):
    """A row's line is its place in the array."""

    def __init__(self, file: BufferedIOBase, name: str) -> None:
        self._file, self.name = file, name

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        items = (item.strip().replace(b"\r\n", b"\n") for item in self._items(on_read))
        return enumerate(filter(None, items), 1)

    def _items(self, on_read: OnRead) -> Iterator[bytes]:
        file = watched(self._file, on_read)
        text = file.read(BUFFER_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
        start = at = 1  # of the item, and of what has not been searched
        depth = 0
        while depth >= 0:
            at = (_IN_ITEM if depth else _BETWEEN_ITEMS).match(text, at).end()  # pyright: ignore[reportOptionalMemberAccess]
            if (mark := text[at : at + 1]) in (b"", b'"'):
                if len(text) - start > MOST_LINE_BYTES:
                    raise SetupError(f"{self.name} has an item of over {MOST_LINE_BYTES >> 20} MiB")
                if not (more := file.read(max(BUFFER_BYTES, len(text) - start))):
                    raise SetupError(f"{self.name} is cut short, or lacks a quote or a bracket")
                text, start, at = text[start:] + more, 0, at - start
                continue
            depth += (mark in b"[{") - (mark in b"]}")
            at += 1
            if mark == b"," or depth < 0:
                yield text[start : at - 1]
                start = at
        if text[at:].strip() or any(map(bytes.strip, iter(file.read1, b""))):
            raise SetupError(f"{self.name} goes on after its array, or has a bracket too many")
