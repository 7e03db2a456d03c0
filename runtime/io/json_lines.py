"""JSON Lines: finding a file's lines, and decoding and encoding one."""

import codecs
import re
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

import msgspec

from ..errors import RowError

MOST_LINE_BYTES = 64 << 20
MOST_NESTING = 100
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

# Each matches what it must pass over too, so that a search takes one pass.
_STRING_OR_CONSTANT = re.compile(rb'"(?>[^"\\]++|\\.)*+"?|(NaN|Infinity)')
_ESCAPE = re.compile(rb"(?i)\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][\da-f]{2})|\\.")
# JSON allows these as they are, but they end a line for some readers or steer a terminal: DEL, the
# C1 controls, the line and paragraph separators, and the overrides of the writing direction.
_CONTROL = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")


def filled_lines(file: BufferedReader, is_limited: bool = True) -> Iterator[tuple[int, bytes]]:
    """Lines that are not blank, with their 1-based numbers. Only a line feed ends one.

    Of a line past the limit, only enough is kept to show that.
    """
    number = 0
    while line := file.readline(MOST_LINE_BYTES + 1 if is_limited else -1):
        number += 1
        if is_limited and len(line) > MOST_LINE_BYTES and not line.endswith(b"\n"):
            while (rest := file.readline(1 << 20)) and not rest.endswith(b"\n"):
                pass
            yield number, line
        elif line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line
        else:
            number += _skip_blank_lines(file)


def decode_object(number: int, line: bytes) -> dict[str, Any]:
    """NaN, which Python and pandas write for a missing value, is read as null."""
    if len(line) > MOST_LINE_BYTES:
        raise RowError("line_too_long", f"line {number} is over {MOST_LINE_BYTES >> 20} MiB")
    if b"NaN" in line:
        line = _STRING_OR_CONSTANT.sub(lambda x: b"null" if x[1] == b"NaN" else x[0], line)
    try:
        row = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RowError("invalid_json", f"line {number} {_fault(line, error)}") from None
    except RecursionError:
        row = None
    may_be_deep = line.count(b"[") + line.count(b"{") > MOST_NESTING
    if row is None or (may_be_deep and _depth(row) > MOST_NESTING):
        raise RowError("invalid_json", f"line {number} nests more than {MOST_NESTING} levels deep")
    return row


def encode(value: Any) -> bytes:
    return escape_controls(msgspec.json.encode(value))


def shown(value: Any) -> str:
    """As JSON, short enough for a message."""
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 60 else text[:57] + "..."


def escape_controls(text: bytes) -> bytes:
    """The same JSON value, safe to split into lines and to print."""
    if text.isascii() and b"\x7f" not in text:
        return text
    return _CONTROL.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), text)


def _skip_blank_lines(file: BufferedReader) -> int:
    """Those in the buffer, all at once: a small gzip file can hold billions."""
    ahead = file.peek()
    blank = len(ahead) - len(ahead.lstrip())
    return file.read(ahead.rfind(b"\n", 0, blank) + 1).count(b"\n")


def _fault(line: bytes, error: Exception) -> str:
    if half := next((found[1] for found in _ESCAPE.finditer(line) if found[1]), None):
        return f"has the lone surrogate {half.decode()}, half of a character that was cut in two"
    if line.startswith(b"{") and any(found[1] for found in _STRING_OR_CONSTANT.finditer(line)):
        return "has Infinity, which is no number in JSON; write null or a finite number"
    return f"is not a JSON object in UTF-8: {error}"


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth
