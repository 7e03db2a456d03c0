"""Files that appear whole or not at all, and failures that name their file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

import msgspec

from ..errors import SetupError
from .json_lines import encode


def check_writable(path: Path, *sources: Path | None) -> None:
    if path.exists() and not path.is_file():
        raise SetupError(f"cannot write {path}: it is a folder or a device; name a file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: its folder is missing or read-only")
    if path.exists() and any(x and x.exists() and path.samefile(x) for x in sources):
        raise SetupError(f"cannot write {path}: it is the input")


class writing_to:  # a class, since it is entered for every row
    """The system's error for a failed write names no file. None is a temporary one."""

    def __init__(self, name: Path | str | None) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            name = self._name or f"a temporary file in {tempfile.gettempdir()} (TMPDIR moves it)"
            raise SetupError(f"cannot write {name}: {error.strerror or error}") from None


def close_quietly(file: IO[bytes]) -> None:
    """For a file that is flushed after each write: closing tries a reported failure once more."""
    with suppress(OSError):
        file.close()


def draft_of(path: Path) -> Path:
    """A fixed name, so that what a killed run leaves is taken over by the next."""
    return path.with_name(f".{path.name}.unfinished")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well."""
    draft = draft_of(path)
    try:
        with writing_to(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_folder(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, document: msgspec.Struct) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.format(encode(document)) + b"\n")


def sync_folder(path: Path) -> None:
    """Make the name of `path` outlast a power cut."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
