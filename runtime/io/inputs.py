"""From what the user named to a reader of its rows."""

import codecs
import gzip
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Self, cast

from ..errors import SetupError, log
from .formats.delimited import DelimitedReader
from .formats.json_array import JsonArrayReader
from .formats.several import SeveralReader
from .formats.tables import PARQUET_MAGIC, is_saved_dataset, require
from .names import ending_of, is_own_file
from .readers import JsonlFileReader, JsonlReader, RowReader
from .streams import with_head

DATA_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
LINES_AFTER_AN_ARRAY = re.compile(rb"\[[^\n]*\]\s*\n\s*\{")  # JSONL with a bad first row


@dataclass(frozen=True)
class Input:
    """Files, a data set, or with neither, standard input."""

    name: str
    files: tuple[Path, ...] = ()
    dataset: str | None = None
    subset: str | None = None
    split: str | None = None

    @classmethod
    def of(cls, *paths: Path) -> Self:
        """Files and folders."""
        for path in paths:
            if not path.exists():
                raise SetupError(f"{path} does not exist")
        files = [file for path in paths for file in (_files_in(path) if path.is_dir() else [path])]
        others = " and the other inputs" * (len(paths) > 1)
        return cls(f"{paths[0]}{others}" if paths else "standard input", tuple(files))


@contextmanager
def open_reader(source: Input, wanted: frozenset[str]) -> Iterator[RowReader]:
    """wanted: the fields that a prompt may be made from"""
    with ExitStack() as files:
        if source.dataset is not None:
            require("datasets", "datasets", "--dataset")
            from .formats.arrow import ArrowReader
            from .formats.hub_datasets import dataset_batches

            batches = dataset_batches(source.dataset, source.subset, source.split)
            reader = ArrowReader(source.name, files.enter_context(closing(batches)), wanted)
        elif len(source.files) > 1:
            reader = SeveralReader(source.name, source.files, partial(_open_file, wanted=wanted))
        elif source.files:
            reader = files.enter_context(_open_file(source.files[0], wanted))
        else:
            reader = JsonlReader(cast(BufferedIOBase, sys.stdin.buffer), source.name)
        yield files.enter_context(closing(reader))


@contextmanager
def _open_file(path: Path, wanted: frozenset[str]) -> Iterator[RowReader]:
    """The name's ending tells the format, unless the file holds JSONL or Parquet."""
    name, ending = str(path), ending_of(path)
    can_seek = path.is_file() and path.suffix.lower() != ".gz"
    with _unpacked(path) as file:
        head, whole = with_head(file, name)
        start, encoding = _start_of(head), json.detect_encoding(head)
        if ending != ".parquet" and not encoding.startswith("utf-8"):
            raise SetupError(f"{name} is in {encoding.upper()[:6]}; save it as UTF-8")
        if head.startswith(PARQUET_MAGIC) and (ending == ".parquet" or b"\0" in head):
            if not can_seek:
                raise SetupError(f"{name} is Parquet, which cannot be read from gzip or a pipe")
            require("pyarrow", "parquet", "Parquet")
            from .formats.arrow import ArrowReader, parquet_batches

            with closing(parquet_batches(path)) as batches:
                yield ArrowReader(name, batches, wanted)
        elif ending in (".csv", ".tsv") and not start.startswith(b"{"):
            yield DelimitedReader(whole, name, wanted)
        elif ending == ".json" and start.startswith(b"[") and not LINES_AFTER_AN_ARRAY.match(start):
            yield JsonArrayReader(whole, name)
        elif ending == ".parquet" and not start.startswith(b"{"):
            raise SetupError(f"{name} is not a Parquet file: it begins with {head[:40]!r}")
        elif can_seek:
            file.seek(0)
            yield JsonlFileReader(file, name)
        else:
            yield JsonlReader(whole, name)


def _files_in(folder: Path) -> list[Path]:
    """In name order. Data sets come with a README, and Spark's with marks such as `_SUCCESS`."""
    if is_saved_dataset(folder):
        raise SetupError(f"{folder} is a saved data set; name it with --dataset")
    found = (path for path in sorted(folder.iterdir()) if path.is_file())
    theirs = [path for path in found if not path.name.startswith(".") and not is_own_file(path)]
    files = [path for path in theirs if ending_of(path) in DATA_ENDINGS or _holds_jsonl(path)]
    if not files:
        raise SetupError(f"{folder} has no input file of its own; subfolders are not searched")
    if others := sorted({path.name for path in theirs} - {path.name for path in files}):
        more = f" and {len(others) - 5:,} more" * (len(others) > 5)
        log.warning(
            "not read, as they hold no rows: %s%s in %s", ", ".join(others[:5]), more, folder
        )
    return files


def _holds_jsonl(path: Path) -> bool:
    with _unpacked(path) as file:
        return _start_of(with_head(file, str(path))[0]).startswith(b'{"')


def _unpacked(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _start_of(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()
