"""Tables that come through Arrow: Parquet files, and what `datasets` loads."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import SetupError
from ..streams import OnRead
from .tables import TableReader, check_names

BATCH_ROWS, BUFFER_BYTES = 256, 1 << 20
ABSENT = b"null_means_absent"  # marks a field of the results that is left out where it is null
# Dates become ISO 8601, decimals text, bytes Base64 and NaN null.
ENCODER = msgspec.json.Encoder(enc_hook=lambda value: value.isoformat())  # for pandas' times

Restore = Callable[[Any], Any]


class ArrowReader(TableReader):
    def __init__(
        self, name: str, batches: Iterable[pa.RecordBatch], wanted: frozenset[str]
    ) -> None:
        """wanted: the columns that a prompt may be made from"""
        self.name, self._batches, self._wanted = name, batches, wanted

    def rows(self, on_read: OnRead) -> Iterator[tuple[int, bytes]]:
        with arrow_failures(self.name):
            for line, row in enumerate(objects(map(self._checked, self._batches)), 1):
                on_read(len(text := ENCODER.encode(row)))
                yield line, text

    def _checked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Some writers do not mark their text as text."""
        check_names(self.name, batch.schema.names)
        for at, field in enumerate(batch.schema):
            if field.name in self._wanted and field.type in (pa.binary(), pa.large_binary()):
                batch = batch.set_column(at, field.name, batch[at].cast(pa.large_string()))
        return batch


def parquet_batches(path: Path) -> Generator[pa.RecordBatch, None, None]:
    """Through a buffer, since one row group may be the whole file."""
    with pq.ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False) as file:
        yield from file.iter_batches(BATCH_ROWS, use_threads=False)


def objects(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        restore = _restorer(pa.struct(batch.schema))
        yield from map(restore, batch.to_pylist()) if restore else batch.to_pylist()


@contextmanager
def arrow_failures(name: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SetupError(f"cannot read {name}: {error}") from None


def _restorer(kind: pa.DataType) -> Restore | None:
    """Gives a value of this type the form that it has in JSON. None if it has that already."""
    if isinstance(kind, pa.JsonType):
        return _unless_null(msgspec.json.decode)
    if isinstance(kind, pa.MapType):
        value = _restorer(kind.item_type) or (lambda item: item)
        return _unless_null(lambda pairs: {str(key): value(item) for key, item in pairs})
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item = _restorer(kind.value_type)
        return item and _unless_null(lambda items: list(map(item, items)))
    if not isinstance(kind, pa.StructType):
        return None
    inner = {field.name: restore for field in kind if (restore := _restorer(field.type))}
    absent = [field.name for field in kind if ABSENT in (field.metadata or {})]

    def restore_object(fields: dict[str, Any]) -> dict[str, Any]:
        for name in absent:
            if fields[name] is None:
                del fields[name]
        return fields | {name: inner[name](fields[name]) for name in inner if name in fields}

    return _unless_null(restore_object) if inner or absent else None


def _unless_null(restore: Restore) -> Restore:
    return lambda value: None if value is None else restore(value)
