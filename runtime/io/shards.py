"""A job dealt out row by row to the tasks of a job array, and their results joined again."""

import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import compress, count, zip_longest
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..engine.stats import Stats, merge_stats
from ..errors import SetupError, log
from .destination import Destination, beside, digest_of
from .progress import UNREADABLE, changed_settings
from .source import Shard, filled_lines, open_rows

SUFFIX = r"\.shard-\d+-of-\d+(?=\.jsonl(\.gz)?$)"
NAMED_LINES = 20


class _Placed(Struct):
    """What tells a result's input line. A Batch answer has it in its id."""

    line: int = 0
    id: Any = None


class ShardFile:
    def __init__(self, path: Path) -> None:
        self.path, stats_path = path, path.with_name(beside(path.name, ".stats.json"))
        try:
            self.stats = msgspec.json.decode(stats_path.read_bytes(), type=Stats)
        except (FileNotFoundError, *UNREADABLE):
            raise SetupError(f"{path} needs its stats beside it, as {stats_path.name}") from None
        job = self.stats.job or {}
        if not (job.get("shard") and self.stats.input_lines):
            raise SetupError(f"{path} was not generated with --shard")
        self.shard, self.job = Shard.parse(job["shard"]), job | {"shard": None}
        self.row_flags = zlib.decompress(self.stats.input_lines)
        if digest_of(path) != self.stats.results_sha256:
            log.warning("%s has been changed since it was generated", path)

    def results(self) -> Generator[tuple[int, bytes], None, None]:
        """Each with its input line. One that cannot be read is left out, and so will be missed."""
        with open_rows(self.path) as file:
            last = 0
            for _, result in filled_lines(file, str(self.path), is_limited=False):
                with suppress(*UNREADABLE, ValueError):
                    placed = msgspec.json.decode(result, type=_Placed)
                    line = placed.line or int(str(placed.id).removeprefix("batch_req_"))
                    if line <= last:
                        raise SetupError(f"{self.path} has line {line:,} twice, or out of order")
                    last = line
                    yield line, result + b"\n"


class Merger:
    def __init__(self, paths: list[Path]) -> None:
        """Skips stats and progress files, which a pattern such as `out.shard-*` matches too."""
        self._files: dict[int, ShardFile] = {}
        for path in paths:
            if path.name.endswith((".stats.json", ".partial")):
                continue
            if path.is_file():
                self._add(ShardFile(path))
            else:
                log.warning("%s does not exist", path)
        if not self._files:
            raise SetupError("none of these files is a finished shard")
        self._first = next(iter(self._files.values()))
        self.paths = [file.path for file in self._files.values()]

    def usual_output(self) -> Path:
        name, found = re.subn(SUFFIX, "", self._first.path.name)
        if not found:
            raise SetupError("name the merged file with -o")
        return self._first.path.with_name(name)

    def find_missing(self) -> tuple[int, str]:
        """How many rows no file has, and a sentence that names them."""
        missing, named, shards = 0, [], set[Shard]()
        for line, shard, result in self._in_order():
            if result is None:
                missing += 1
                named += [line][: NAMED_LINES - len(named)]
                shards.add(shard)
        lines = ", ".join(map(str, named)) + (", ..." if missing > len(named) else "")
        flags = ", ".join(f"--shard {shard}" for shard in sorted(shards))
        return missing, f"rows are missing, {missing:,} in all: input lines {lines}, of {flags}"

    def write(self, output: Path, overwrite: bool, missing: int) -> Stats:
        """A whole file is the one that `gen run` would have written, and is known to it as that."""
        for path in self.paths:
            if output.exists() and output.samefile(path):
                raise SetupError(f"cannot write {output}: it is one of the shards")
        stats = merge_stats([file.stats for file in self._files.values()])
        stats.rows = sum(self._first.row_flags) - missing
        job = self._first.job | {"shard": "some" if missing else None}
        with Destination(output, None, overwrite) as destination:
            results = (result for _, _, result in self._in_order() if result)
            if destination.claim(job) is None:
                destination.replace(job, stats, results)
            elif not _holds(output, results):  # a shard was run again, or edited
                raise SetupError(
                    f"{output} has other results than these shards; pass --overwrite to replace "
                    "it, or change -o"
                )
        return stats

    def _add(self, file: ShardFile) -> None:
        for other in list(self._files.values())[:1]:
            changes = list(changed_settings(other.job, file.job))
            changes += ["number of shards"] * (other.shard.total != file.shard.total)
            if changes:
                raise SetupError(f"{other.path} and {file.path} differ in: {', '.join(changes)}")
        if twin := self._files.get(file.shard.number):
            raise SetupError(f"{twin.path} and {file.path} are both shard {file.shard}")
        self._files[file.shard.number] = file

    def _in_order(self) -> Iterator[tuple[int, Shard, bytes | None]]:
        """Every row of the input: its line, its shard, and its result if that is there."""
        total = self._first.shard.total
        with ExitStack() as files:
            readers = {n: files.enter_context(closing(f.results())) for n, f in self._files.items()}
            heads = {number: next(reader, None) for number, reader in readers.items()}
            for row, line in enumerate(compress(count(1), self._first.row_flags)):
                number, result = row % total, None
                if (head := heads.get(number)) and head[0] == line:
                    result, heads[number] = head[1], next(readers[number], None)
                yield line, Shard(number, total), result
            for number, head in heads.items():
                if head:
                    path = self._files[number].path
                    raise SetupError(f"{path} has line {head[0]:,}, which is not of its shard")


def _holds(path: Path, results: Iterable[bytes]) -> bool:
    with open_rows(path) as file:
        return all(old == new for old, new in zip_longest(file, results))
