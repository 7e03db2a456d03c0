"""Result lines, and files that appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from ..errors import SetupError
from ..requests.rows import Result

FAILURE_FIELDS = ("id", "line", "error")


def plain_answer(result: Result) -> dict[str, Any]:
    fields = msgspec.structs.asdict(result)
    if result.error:
        meta = {"meta": result.meta} if result.meta else {}
        return {name: fields[name] for name in FAILURE_FIELDS} | meta
    return {name: value for name, value in fields.items() if value is not None}


def check_writable(path: Path, source: Path | None) -> None:
    if path.exists() and not path.is_file():
        raise SetupError(f"cannot write {path}: it is a folder or a device; name a file")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: its folder is missing or read-only")
    if source and source.exists() and path.exists() and path.samefile(source):
        raise SetupError(f"cannot write {path}: it is the input")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends well."""
    # A fixed name, so that what a killed run leaves is taken over by the next.
    draft = path.with_name(f".{path.name}.unfinished")
    try:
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
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def sync_folder(path: Path) -> None:
    """Make the name of `path` outlast a power cut."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
