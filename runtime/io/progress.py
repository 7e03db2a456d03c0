"""The progress file, which keeps a job's finished rows until all of them are there.

It is only appended to, so a crash can tear its last line and no other. Whoever holds its lock
holds the job's output.
"""

import fcntl
import os
import tempfile
import threading
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import date, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct

from ..errors import SetupError, log
from . import format_1
from .identity import Identity, changed_settings
from .records import (
    FORMAT,
    MAGIC,
    Header,
    Record,
    has_seal,
    is_whole,
    read_header,
    read_record,
    seal,
    seed_of,
)
from .source import Source
from .streams import ReadingNotices
from .writing import close_quietly, draft_of, sync_folder, writing_to

if TYPE_CHECKING:
    from ..requests.intake import Intake

SYNC_EVERY_S = 1.0  # what a power cut can cost; a killed process loses nothing
WITNESSES = 8  # the lines that are asked whose file it is, when its header is damaged
DAYS_BACK = 366  # that such a job may have begun


class Totals(Struct):
    rows: int = 0
    failed_rows: int = 0
    truncated_rows: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    good_rows_checksum: int = 0  # a sum, so that shards' add up

    def count(self, record: Record) -> None:
        self.rows += 1
        self.failed_rows += record.failed
        self.truncated_rows += record.truncated
        self.prompt_tokens += record.prompt_tokens
        self.output_tokens += record.output_tokens
        if not record.failed:
            self.good_rows_checksum += zlib.crc32(b"%d" % record.line, record.input_crc32 or 0)


class StoredRecords:
    """Where a file has the record of each of a job's rows, by the row's place."""

    def __init__(self, file: BinaryIO, rows: int, seed: int | None) -> None:
        self._file, self._seed = file, seed
        self.offsets = array("q", [0]) * rows  # 0: there is none

    def has(self, place: int) -> bool:
        return self.offsets[place] > 0

    def at(self, place: int) -> Record:
        self._file.seek(self.offsets[place])
        if (record := read_record(self._file.readline(), self._seed)) is None:
            raise SetupError("the progress file was damaged while the job ran")
        return record

    def __iter__(self) -> Iterator[Record]:
        return map(self.at, filter(self.has, range(len(self.offsets))))


class Progress:
    """With no path, an unnamed file that only puts the rows in order."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.identity: Identity | None = None  # the stored one, if any of its rows is stored
        self.replaces: str | None = None  # as in its header
        self.is_foreign = self.has_damaged_header = False
        self.resumed, self.totals = Totals(), Totals()  # of earlier runs, and of all
        with writing_to(path):
            self._file: BinaryIO = _open_locked(path) if path else tempfile.TemporaryFile()  # noqa: SIM115
        self._seed: int | None = None  # of the records' checksums
        self._records = StoredRecords(self._file, 0, None)
        self._size = 0  # of what this job goes on from, up to the end of the last whole line
        self._closing, self._syncing = threading.Event(), Future[None]()
        self._keeps = True  # until it is known to hold no row

    def read_header(self) -> None:
        self._file.seek(0)
        # After a power cut, the start may be all zeros.
        looks_ours = MAGIC.startswith(self._file.read(len(MAGIC)).rstrip(b"\0"))
        self._file.seek(0)
        if not (first := self._file.readline()).endswith(b"\n"):
            self._keeps = self.is_foreign = not looks_ours
        elif (header := read_header(first)) is None:
            self.has_damaged_header = any(map(has_seal, self._witnesses()))
            self.is_foreign = not self.has_damaged_header
        elif header.format not in (1, FORMAT):
            self.is_foreign = True
        else:
            self._seed = None if header.format == 1 else seed_of(header.job)
            self._keeps = any(record and _is_done(record) for _, record in self._scan())
            if self._keeps:
                self.identity, self.replaces = header.job, header.replaces
            else:
                self._warn_of_damage(sum(record is None for _, record in self._scan()))

    def recover(self, identity: Identity) -> None:
        """With a damaged header, the records' checksums still tell whether they are this job's."""
        witnesses, tomorrow = self._witnesses(), date.today() + timedelta(1)
        days = [] if "date" in identity else range(DAYS_BACK + 2)
        for guess in [identity, *(identity | {"date": str(tomorrow - timedelta(n))} for n in days)]:
            if any(is_whole(line, seed_of(guess)) for line in witnesses):
                self.identity, self._seed = guess, seed_of(guess)
                return

    def is_of(self, identity: Identity) -> bool:
        return self.identity is not None and not changed_settings(self.identity, identity)

    def good_records(self) -> Iterator[Record]:
        return (record for _, record in self._scan() if record and not record.failed)

    def revise(
        self,
        identity: Identity,
        source: Source,
        intake: "Intake",
        carried: Iterable[Record],
        drops_failures: bool,
        replaces: str | None,
    ) -> None:
        """Make the stored rows, and others from finished results, those of this job."""
        stored = self._index(source, lambda record: True) if self.identity else ()
        if stored and self._seed is None:
            stored = format_1.upgraded(stored, source, intake)
        records = (x for x in chain(stored, carried) if not (x.failed and drops_failures))
        self.replaces = replaces
        self._rewrite(identity, records)

    def resume(self, identity: Identity, source: Source, intake: "Intake") -> None:
        """Take in the stored rows that stand, if they are this job's."""
        if not self.is_of(identity):
            return
        if self._seed is None:
            stored = self._index(source, lambda record: True)
            self._rewrite(identity, format_1.upgraded(stored, source, intake))
        elif self.has_damaged_header:
            log.warning("the header of %s was damaged, and is written again", self.path)
            self._rewrite(identity, self._index(source, lambda record: True))
        changed = set[int]()

        def stands(record: Record) -> bool:
            if record.max_model_len.allow(intake.max_len):
                changed.discard(record.line)
                self.resumed.count(record)
                self.totals.count(record)
                return True
            changed.add(record.line)
            return False

        self._records = self._index(source, stands)
        if changed:
            log.warning(
                "rows that are generated again, since --max-model-len is now %s: %s",
                f"{intake.max_len:,}",
                f"{len(changed):,}",
            )

    def begin(self, identity: Identity, rows: int) -> None:
        """Go on from the rows that `resume` took in, and drop any others."""
        with writing_to(self.path):
            self._file.truncate(self._size)
            self._file.seek(self._size)
            if not self._size:
                self.identity, self._seed, self._keeps = identity, seed_of(identity), False
                self._records, self.replaces = StoredRecords(self._file, rows, self._seed), None
                self._write(seal(Header(FORMAT, identity)))
            self._keeps |= self.replaces is not None
            if self.path:
                os.fsync(self._file.fileno())
                sync_folder(self.path)
                thread = ThreadPoolExecutor(1)
                self._syncing = thread.submit(self._keep_syncing)
                thread.shutdown(wait=False)

    def has(self, place: int) -> bool:
        return self._records.has(place)

    def append(self, place: int, record: Record) -> None:
        with writing_to(self.path):
            if self._syncing.done():
                self._syncing.result()  # it has failed
            self._keeps, self._records.offsets[place] = True, self._size
            self._write(seal(record, self._seed or 0))
        self.totals.count(record)

    def in_order(self) -> Iterator[bytes]:
        for record in self._records:
            yield bytes(record.result)

    def discard(self) -> None:
        self._keeps = False

    def close(self) -> None:
        self._closing.set()
        if self._syncing.running():
            self._syncing.exception()  # waits
        if self.path and not self._keeps:
            self.path.unlink(missing_ok=True)
        close_quietly(self._file)

    def _witnesses(self) -> list[bytes]:
        self._file.seek(0)
        return list(islice(self._file, 1, 1 + WITNESSES))

    def _scan(self) -> Iterator[tuple[range, Record | None]]:
        """Each whole line after the header: its place in the file, and its record if undamaged."""
        self._file.seek(0)
        start, on_read = len(self._file.readline()), ReadingNotices(self.path)
        for line in self._file:
            on_read(len(line))
            if line.endswith(b"\n"):
                yield range(start, start := start + len(line)), read_record(line, self._seed)

    def _index(self, source: Source, stands: Callable[[Record], bool]) -> StoredRecords:
        stored, damaged = StoredRecords(self._file, len(source), self._seed), 0
        for extent, record in self._scan():
            self._size = extent.stop
            if record and not _is_done(record):
                continue
            place = record and source.place_of(record.line)
            if not record or place is None or not self._is_sound(record):
                damaged += 1
            elif not stored.has(place) and stands(record):
                stored.offsets[place] = extent.start
        self._warn_of_damage(damaged)
        return stored

    def _warn_of_damage(self, records: int) -> None:
        if records:
            log.warning("damaged records in %s, which are left out: %s", self.path, f"{records:,}")

    def _is_sound(self, record: Record) -> bool:
        return self._seed is not None or format_1.is_consistent(record)

    def _rewrite(self, identity: Identity, records: Iterable[Record]) -> None:
        """The new file is locked before it takes the old one's place."""
        assert self.path, "an unnamed file has no earlier rows"
        draft, seed = draft_of(self.path), seed_of(identity)
        with writing_to(self.path):
            file = _open_locked(draft)
            try:
                file.truncate(0)
                size = file.write(seal(Header(FORMAT, identity, self.replaces)))
                file.writelines(seal(record, seed) for record in records)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(self.path)
            except BaseException:
                close_quietly(file)
                draft.unlink(missing_ok=True)
                raise
        self._file.close()
        self._file, self.identity, self._seed, self._size = file, identity, seed, size
        self.has_damaged_header = False

    def _write(self, line: bytes) -> None:
        self._size += self._file.write(line)
        self._file.flush()

    def _keep_syncing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(SYNC_EVERY_S)
            os.fsync(self._file.fileno())


def _is_done(record: Record) -> bool:
    """A row that failed is tried again, since more capacity may mend it."""
    return record.is_carried or not record.failed


def _open_locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise SetupError(
                f"another run is writing {path.with_suffix('')}; wait for it, or change -o"
            ) from None
        # The last holder may have removed the file between our opening and our locking it.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
