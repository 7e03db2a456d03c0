"""How much a template may do in one rendering. It is counted, never timed."""

import re
from collections.abc import Mapping, Sized
from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.utils import Namespace

# A step is a turn of a loop, an item that is looked at, or so many characters copied.
CHARACTERS_PER_STEP = 512
STEPS_PER_CALL = 8
# Each limit has a base, and a part for every character of the template's input.
STEPS, STEPS_PER_CHARACTER, MOST_STEPS = 100_000, 100, 20_000_000
LENGTH, LENGTH_PER_CHARACTER = 1 << 20, 16
NUMBER_BITS = 4096

CONTAINERS = list, tuple, dict, set, range, type({}.items()), type({}.values()), type({}.keys())
PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
INSERTING = {"expandtabs", "indent", "join", "replace", "translate", "urlize", "wordwrap"}
FORMATTING = {"format", "format_map"}
GROWING = PADDING | INSERTING | FORMATTING | {"round", "tojson"}
FIELD_WIDTHS = re.compile(
    r"(?:%(?:\([^()]*\))?|\{[^{}:]*:(?:.?[<>=^])?)[-+ #]*"  # a field of `%` or of `str.format`
    r"([*{]|\d*)(?:\.([*{]|\d+))?"  # its width and precision, or that an argument gives them
)


class Allowance:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._unmeasured: Mapping[str, Any] | None = variables
        self._steps, self._most_steps, self._most_length = 0, STEPS, LENGTH

    def spend(self, steps: int, length: int = 0) -> None:
        """Count some steps, and the making of a text or list of this length."""
        self._steps += steps + length // CHARACTERS_PER_STEP
        if self._steps > self._most_steps or length > self._most_length:
            self._grow_or_refuse(length)

    def weigh(self, value: Any) -> int:
        """Count turning `value` into text, and return about its length.

        A list may hold one long text a million times, so its items are visited.
        """
        length, pending = 0, [value]
        while pending:
            item = pending.pop()
            if isinstance(item, (str, bytes)):
                length += len(item)
            elif isinstance(item, CONTAINERS):
                self.spend(len(item))
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            elif isinstance(item, Namespace):
                pending.append(item._Namespace__attrs)
            length += 1
        self.spend(0, length)
        return length

    def foresee(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Count a call of one of `GROWING` ahead, as its result may be too large to make."""
        numbers = [abs(value) for value in arguments if isinstance(value, int)]
        widest = max([*numbers, *map(self.weigh, arguments)], default=0)
        if name == "round":
            check_bits(widest)
        elif name in PADDING:
            self.spend(0, widest)
        elif name in FORMATTING:
            self.spend(0, _formatted_length(str(subject), self.weigh(arguments), widest))
        else:
            self.spend(0, self._insertions(name, subject, arguments, widest))

    def _insertions(self, name: str, subject: Any, arguments: list[Any], widest: int) -> int:
        """The most characters that the call adds to its subject."""
        if name == "tojson":
            if widest < 16:  # as for any indent in use, which adds little to what was weighed
                return 0
            steps = self._steps
            self.weigh(subject)
            return widest * (self._steps - steps)  # an indent or a separator for each item
        if name == "join":
            return widest * (len(subject) if isinstance(subject, Sized) else 0)
        text: Any = subject if isinstance(subject, str | bytes) else str(subject)
        if name == "replace" and len(arguments) > 1 and type(arguments[0]) is type(text):
            return text.count(arguments[0]) * self.weigh(arguments[1])
        if name == "indent":
            return widest * (len(text.splitlines()) + 1)
        return widest * len(text)

    def _grow_or_refuse(self, length: int) -> None:
        # Most renderings stay within the base, and so never measure their input.
        if self._unmeasured is not None:
            characters, self._unmeasured = _characters(dict(self._unmeasured)), None
            self._most_steps = min(STEPS + STEPS_PER_CHARACTER * characters, MOST_STEPS)
            self._most_length = LENGTH + LENGTH_PER_CHARACTER * characters
        if length > self._most_length:
            raise SecurityError(f"it makes a text or list longer than {self._most_length:,}")
        if self._steps > self._most_steps:
            raise SecurityError(f"it takes more than {self._most_steps:,} steps")


def check_bits(bits: int) -> None:
    if bits > NUMBER_BITS:
        raise SecurityError(f"it makes a number of more than {NUMBER_BITS:,} bits")


def _characters(variables: dict[str, Any]) -> int:
    """About as many as its JSON has."""
    characters, seen, pending = 0, set(), list[Any]([variables])
    while pending:
        item = pending.pop()
        characters += 4 + (len(item) if isinstance(item, str) else 0)
        if isinstance(item, (dict, list, tuple)) and id(item) not in seen:
            seen.add(id(item))
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return characters


def _formatted_length(form: str, values_length: int, widest_value: int) -> int:
    widths = (width for field in FIELD_WIDTHS.findall(form) for width in field if width)
    padding = sum(int(width[:18]) if width.isdigit() else widest_value for width in widths)
    # A field with a name or a number may repeat a value.
    return padding + values_length * len(re.findall(r"%\(|\{\w", form))
