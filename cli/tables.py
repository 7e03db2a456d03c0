"""Standard output: the tables of reports."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from .console import printable


def report_console() -> Console:
    out = Console(markup=False, emoji=False, highlight=False)
    if not out.is_terminal:
        out.width = 120
    return out


def number(value: float | None, digits: int = 0, unit: float = 1) -> str:
    return "-" if value is None else f"{value / unit:,.{digits}f}"


def table(labels: list[str], figures: Iterable[str], rows: Iterable[list[str]]) -> Table:
    """A narrow terminal folds cells, and cuts nothing off."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in labels:
        grid.add_column(printable(heading), overflow="fold")
    for heading in figures:
        grid.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        grid.add_row(*map(printable, row))
    return grid
