"""What all tables have in common: their columns are data, whatever they are named."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from ...errors import RowError, SetupError
from ..json_lines import decode_object
from ..readers import RowReader

PARQUET_MAGIC = b"PAR1"


class TableReader(RowReader):
    """A row is a JSON object of its cells, or a JSON string that says what is wrong with it."""

    has_options = False

    def fields(self, line: int, row: bytes) -> dict[str, Any]:
        if row.startswith(b'"'):
            raise RowError("invalid_row", msgspec.json.decode(row))
        return decode_object(line, row)


def check_names(table: str, columns: list[str]) -> None:
    seen = set[str]()
    for column in columns:
        if column in seen:
            raise SetupError(f"{table} has two columns named {column[:40]!r}; rename one")
        seen.add(column)


def is_saved_dataset(folder: Path) -> bool:
    """By `save_to_disk`, as one split or as several."""
    is_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_split or (folder / "dataset_dict.json").is_file()


def require(package: str, extra: str, purpose: str) -> None:
    if not find_spec(package):
        raise SetupError(
            f"{purpose} needs {package}; install it, or this package's `{extra}` extra"
        )
