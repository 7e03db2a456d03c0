"""The files that `gen bench` and `gen compare` save."""

from importlib.util import find_spec
from pathlib import Path

from ..errors import SetupError
from .writing import check_writable


def check_destinations(source: Path | None, plot: Path | None, *others: Path | None) -> None:
    paths = [path for path in (plot, *others) if path]
    for path in paths:
        check_writable(path, source)
    if len({path.resolve() for path in paths}) < len(paths):
        raise SetupError("two of the files to save have the same name")
    if plot and not find_spec("matplotlib"):
        raise SetupError("--plot needs matplotlib; install it, or this package's `plot` extra")
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"--plot writes .png, .svg or .pdf, not {plot.name}")


def plain_label(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and leaves _names out of legends."""
    return text.replace("$", r"\$").lstrip("_")
