"""A job dealt out row by row to the tasks of a job array, and their results joined again."""

import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ..engine.stats import Stats, merge_stats
from ..errors import SetupError, log
from .batch_api import ID_PREFIX
from .destination import Destination
from .identity import Identity, changed_settings
from .inheritance import PREAMBLES
from .json_lines import UNREADABLE, escape_controls, shown
from .names import PROGRESS, SHARD_SUFFIX, STATS, digest_of, read_stats, stats_paths
from .row_lines import RowLines
from .source import Shard
from .writers import read_results

NAMED_LINES = 20
EXPLAINED = {
    "breakeven": "breakeven (`auto` reads rows in other ways on other kinds of device)",
    PREAMBLES: f"{PREAMBLES} (whether `auto` counted the rows' tools and template options)",
}
TOLERATED = {
    "date": "which changes the prompts if the chat template prints today's date",
    "max_model_len": "which changes the rows that reach it",
}


class _Placed(Struct):
    """What tells a result's input line. A Batch answer has it in its id."""

    line: int = 0
    id: Any = None


class Merged(NamedTuple):
    stats: Stats
    output: Path
    shards: int
    missing: str | None  # a sentence that names the rows that no shard has


def merge_shards(
    paths: list[Path], output: Path | None, allow_missing: bool, overwrite: bool
) -> Merged:
    """With no `output`, it is the shards' name without their numbers."""
    merger = Merger(paths)
    output = output or merger.usual_output()
    missing, which = merger.find_missing()
    if missing and not allow_missing:
        raise SetupError(f"{which}; generate them, or pass --allow-missing")
    stats = merger.write(output, overwrite, missing)
    return Merged(stats, output, len(merger.paths), which if missing else None)


class ShardFile:
    def __init__(self, path: Path) -> None:
        usual, own = stats_paths(path)
        stats_path = own if own.exists() else usual
        if (stats := read_stats(stats_path)) is None:
            raise SetupError(f"{path} needs its stats beside it, undamaged, as {stats_path.name}")
        self.path, self.stats, identity = path, stats, stats.job or {}
        if not (identity.get("shard") and stats.input_lines):
            raise SetupError(f"{path} was not generated with --shard")
        try:
            self.shard = Shard.parse(str(identity["shard"]))
            self.lines = RowLines.unpack(stats.input_lines)
        except (SetupError, zlib.error):
            raise SetupError(f"{stats_path} is damaged; generate that shard again") from None
        self.identity = identity | {"shard": None}
        if digest_of(path) != self.stats.results_sha256:
            log.warning("%s has been changed since it was generated", path)

    def results(self) -> Generator[tuple[int, bytes], None, None]:
        """Each with its input line. One that cannot be read is left out, and so will be missed."""
        with closing(read_results(self.path)) as results:
            last = 0
            for result in results:
                with suppress(*UNREADABLE, ValueError):
                    placed = msgspec.json.decode(result.decode(), type=_Placed)
                    line = placed.line or int(str(placed.id).removeprefix(ID_PREFIX))
                    if line <= last:
                        raise SetupError(f"{self.path} has line {line:,} twice, or out of order")
                    last = line
                    yield line, escape_controls(result)


class Merger:
    def __init__(self, paths: list[Path]) -> None:
        """Skips stats and progress files, which a pattern such as `out.shard-*` matches too."""
        self._files: dict[int, ShardFile] = {}
        for path in paths:
            if path.name.endswith((STATS, PROGRESS)):
                continue
            if path.is_file():
                self._add(ShardFile(path))
            else:
                log.warning("%s does not exist", path)
        if not self._files:
            raise SetupError("none of these files is a finished shard")
        self._first = next(iter(self._files.values()))
        self.paths = [file.path for file in self._files.values()]
        self._warn_of_differences()

    def usual_output(self) -> Path:
        name, found = re.subn(SHARD_SUFFIX, "", self._first.path.name)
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
        stats.rows = len(self._first.lines) - missing
        identity = self._first.identity | {"shard": "some" if missing else None}
        with Destination(output, (), overwrite) as destination:
            if destination.claim(_undated(identity)) is None:
                destination.replace(identity, stats, self._results)
            elif not _holds(output, self._results()):  # a shard was run again, or edited
                raise SetupError(
                    f"{output} has other results than these shards; pass --overwrite to replace "
                    "it, or change -o"
                )
        return stats

    def _results(self) -> Iterator[bytes]:
        return (result for _, _, result in self._in_order() if result)

    def _add(self, file: ShardFile) -> None:
        for other in list(self._files.values())[:1]:
            changes = list(changed_settings(other.identity, _undated(file.identity)))
            changes += ["number of shards"] * (other.shard.total != file.shard.total)
            is_alike = other.identity.get(PREAMBLES) == file.identity.get(PREAMBLES)
            changes = changes or [PREAMBLES] * (not is_alike)
            if changes:
                names = ", ".join(EXPLAINED.get(name, name) for name in changes)
                raise SetupError(f"{other.path} and {file.path} differ in: {names}")
        if twin := self._files.get(file.shard.number):
            raise SetupError(f"{twin.path} and {file.path} are both shard {file.shard}")
        self._files[file.shard.number] = file

    def _warn_of_differences(self) -> None:
        """These may change no row at all, so they do not stop a merge."""
        for name, effect in TOLERATED.items():
            values = [file.stats.settings.get(name) for file in self._files.values()]
            if len(found := sorted({shown(value) for value in values if value})) > 1:
                flag = f"--{name.replace('_', '-')}"
                log.warning("the shards differ in %s (%s), %s", flag, ", ".join(found), effect)

    def _in_order(self) -> Iterator[tuple[int, Shard, bytes | None]]:
        """Every row of the input: its line, its shard, and its result if that is there."""
        total = self._first.shard.total
        with ExitStack() as files:
            readers = {n: files.enter_context(closing(f.results())) for n, f in self._files.items()}
            heads = {number: next(reader, None) for number, reader in readers.items()}
            for row, line in enumerate(self._first.lines):
                number, result = row % total, None
                if (head := heads.get(number)) and head[0] == line:
                    result, heads[number] = head[1], next(readers[number], None)
                yield line, Shard(number, total), result
            for number, head in heads.items():
                if head:
                    path = self._files[number].path
                    raise SetupError(f"{path} has line {head[0]:,}, which is not of its shard")


def _undated(identity: Identity) -> Identity:
    return {name: value for name, value in identity.items() if name != "date"}


def _holds(path: Path, results: Iterable[bytes]) -> bool:
    with closing(read_results(path)) as stored:
        pairs = zip_longest(stored, results, fillvalue=b"null")
        return all(msgspec.json.decode(old) == msgspec.json.decode(new) for old, new in pairs)
