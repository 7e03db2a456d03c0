"""Reading a YAML file that anyone may have written."""

from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import yaml

from ..errors import SetupError

T = TypeVar("T")

MOST_BYTES = 1 << 20  # of the file, and of its content with every alias written out
MOST_NESTING = 100
# A value that does not fit its tag, such as `!!bool 7`, raises whatever its conversion does.
BAD_VALUES = (ValueError, LookupError, AttributeError, TypeError, OverflowError)


class _Extent(NamedTuple):
    size: int
    depth: int


def read_yaml(name: str | Path, named: dict[str, Path], kind: str, schema: type[T]) -> T:
    """One of the `named` files, or else the user's own file."""
    path = named.get(str(name), Path(name))
    if not path.is_file():
        raise SetupError(f"{kind} {name} is no file, and none of: {', '.join(named)}")
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
        _check_extent(text)
        content = msgspec.yaml.decode(text, type=schema, strict=False)
        msgspec.json.encode(content)  # stats and reports will hold it
    except (yaml.YAMLError, OSError, msgspec.MsgspecError, *BAD_VALUES) as error:
        raise SetupError(f"{kind} {name}: {error}") from None
    return content


def _check_extent(text: bytes) -> None:
    """Aliases of aliases multiply, so the content is measured before any of it is built."""
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is over {MOST_BYTES >> 20} MiB")
    anchors: dict[str | None, _Extent] = {}
    opened: list[tuple[str | None, int, int]] = []  # anchor, `size` at its start, deepest before
    size = deepest = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        match event:
            case yaml.CollectionStartEvent():
                opened.append((event.anchor, size, deepest))
                anchors[event.anchor] = _Extent(MOST_BYTES + 1, 0)  # within itself, it is endless
                size, deepest = size + 1, len(opened)
            case yaml.CollectionEndEvent():
                anchor, start, before = opened.pop()
                anchors[anchor] = _Extent(size - start, deepest - len(opened))
                deepest = max(deepest, before)
            case yaml.ScalarEvent():
                anchors[event.anchor] = _Extent(len(event.value) + 1, 0)
                size += len(event.value) + 1
            case yaml.AliasEvent():
                extent = anchors.get(event.anchor, _Extent(0, 0))
                size, deepest = size + extent.size, max(deepest, len(opened) + extent.depth)
        if size > MOST_BYTES:
            raise ValueError(f"with its aliases written out, it is over {MOST_BYTES >> 20} MiB")
        if deepest > MOST_NESTING:
            raise ValueError(f"it nests more than {MOST_NESTING} levels deep")
