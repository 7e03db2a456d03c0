"""Results as Parquet, with one schema for good and failed rows."""

from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.inspect import type_info

from ...requests.rows import Result
from ..json_lines import encode
from ..writers import Results, ResultWriter
from .arrow import arrow_failures, objects, parquet_batches
from .columns import Column

GROUP_ROWS, GROUP_BYTES = 4096, 1 << 22
FORMAT = {b"sparsegen_format": b"1"}
LINES_AS_IDS = b"sparsegen_lines_as_ids"  # some rows have no id of their own among those of text
BATCH_COLUMNS = ("id", "custom_id", "response", "error", "meta")
TOOL_CALLS = [{"id": "", "type": "", "function": {"name": "", "arguments": ""}}]


class ParquetWriter(ResultWriter):
    def write(self, file: BinaryIO, results: Results) -> None:
        row, has_lines_as_ids = _row_column(results())
        notes = FORMAT | ({LINES_AS_IDS: b"1"} if has_lines_as_ids else {})
        schema, plain = pa.schema(row.arrow_type(), notes), pa.schema(row.arrow_type(False))
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in _groups(results()):
                for result in group if has_lines_as_ids else ():
                    result["id"] = str(result["id"])
                table = pa.Table.from_pylist([row.stored(result) for result in group], plain)
                writer.write_table(table.cast(schema))

    def read(self, path: Path) -> Generator[bytes, None, None]:
        with arrow_failures(path):
            has_lines_as_ids = LINES_AS_IDS in (pq.read_schema(path).metadata or {})
            for result in objects(parquet_batches(path)):
                if has_lines_as_ids and result["id"] == str(result.get("line")):
                    result["id"] = result["line"]
                yield encode(result)


def _row_column(results: Iterable[bytes]) -> tuple[Column, bool]:
    """And whether line numbers stand among ids of text, whose type they should not change."""
    row = Column.declared(type_info(Result))
    for sample in filter(None, (row, row.fields["samples"].items)):
        sample.fields["tool_calls"].take(TOOL_CALLS)
    has_plain_rows = has_default_ids = False
    for result in map(msgspec.json.decode, results):
        has_plain_rows |= "line" in result
        if type(result["id"]) is int and result["id"] == result.get("line"):
            has_default_ids, result["id"] = True, None
        row.take(result)
    has_lines_as_ids = has_default_ids and row.fields["id"].kind is str
    if not has_lines_as_ids and (has_default_ids or row.fields["id"].kind is None):
        row.fields["id"].take(1)
    is_batch = "custom_id" in row.fields and not has_plain_rows
    names = BATCH_COLUMNS if is_batch else sorted(row.fields, key=lambda name: name == "meta")
    row.fields = {name: row.fields[name] for name in names}
    return row, has_lines_as_ids


def _groups(results: Iterable[bytes]) -> Iterator[list[dict[str, Any]]]:
    group, size = [], 0
    for result in results:
        group.append(msgspec.json.decode(result))
        size += len(result)
        if len(group) == GROUP_ROWS or size >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
