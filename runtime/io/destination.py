"""A job's files, and what may be done to those that are there already."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, Self

from ..engine.stats import Stats
from ..errors import SetupError
from .identity import Identity, changed_settings
from .json_lines import shown
from .names import digest_of, progress_path, read_stats, stats_path, stats_paths
from .progress import Progress
from .writers import Results, check_ending, writer_for
from .writing import check_writable, replacing, write_json, writing_to

BY_CONTENT = {"input": "the input's rows", "model": "the model's files", "lora": "the adapters"}
OF_INPUT = frozenset(["input", "limit"])
REVISING = "--extend runs added rows, and --retry-failed corrected ones"


class Destination:
    """A path of None is standard output. Another run is locked out for as long as this is open."""

    def __init__(self, path: Path | None, sources: Sequence[Path], overwrite: bool) -> None:
        self.path, self.overwrites = path, overwrite
        self._stdout = sys.stdout  # before Ray's is diverted
        if path:
            for own in (path, *stats_paths(path), progress_path(path)):
                check_writable(own, *sources)
            check_ending(path)

    def __enter__(self) -> Self:
        self.progress = Progress(self.path and progress_path(self.path))
        try:
            self.progress.read_header()
            if self.progress.is_foreign and not self.overwrites:
                _refuse(self.progress.path, "is no progress file that this release can read")
            self.finished = self._find_finished()
        except BaseException:
            self.progress.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()

    def earlier_jobs(self) -> list[Identity]:
        """Those whose rows are here."""
        found = self.finished and self.finished.job, self.progress.identity
        return [identity for identity in found if identity]

    def claim(self, identity: Identity) -> Stats | None:
        """Refuse if another job's rows are here. Returns this job's stats if it is finished."""
        progress = self.progress
        if finished := self.finished:
            check_same(self.path, finished.job or {}, identity)
            if progress.is_of(identity):  # the run ended just before it could remove it
                progress.discard()
        elif progress.identity and not self.overwrites:
            check_same(progress.path, progress.identity, identity)
        elif progress.has_damaged_header and not self.overwrites:
            _refuse(progress.path, "has a damaged header, and its rows are not this job's")
        return finished

    def finish(self, identity: Identity, stats: Stats) -> None:
        if self.path:
            self.replace(identity, stats, self.progress.in_order)
        else:
            with writing_to("standard output"):
                writer_for(None).write(self._stdout.buffer, self.progress.in_order)
                self._stdout.buffer.flush()

    def replace(self, identity: Identity, stats: Stats, results: Results) -> None:
        """Put the results of a whole job in place, with their stats."""
        assert self.path, "standard output has no place"
        self._find_finished()  # someone may have put a file there since
        with replacing(self.path) as file:
            writer_for(self.path).write(file, results)
            file.flush()
            # The stats come first: they are how a later run knows the results to be ours.
            stats.job, stats.results_sha256 = identity, digest_of(Path(file.name))
            write_json(stats_path(self.path), stats)
        self.progress.discard()

    def _find_finished(self) -> Stats | None:
        """The stats of the results that are there. Refuses files that we did not write."""
        if self.path is None or self.overwrites:
            return None
        stats = read_stats(beside := stats_path(self.path))
        if not self.path.exists():
            if stats is None and beside.exists():
                _refuse(beside, "exists")
            return None
        if stats is None or stats.results_sha256 is None:
            _refuse(self.path, "exists")
        if (digest := digest_of(self.path)) == self.progress.replaces:
            return None  # they are being retried or extended, and their rows have been copied
        if stats.results_sha256 != digest:
            _refuse(self.path, "has been changed since it was generated")
        return stats


def check_same(path: Path | None, stored: Identity, identity: Identity) -> None:
    changed = changed_settings(stored, identity)
    changes = [
        BY_CONTENT.get(name) or f"{name} (was {shown(was)}, now {shown(identity[name])})"
        for name, was in changed.items()
    ]
    if changes:
        advice = "" if changed.keys() - OF_INPUT else f". {REVISING}"
        _refuse(path, f"is of another job. What has changed: {', '.join(changes)}{advice}")


def _refuse(path: Path | None, cause: str) -> NoReturn:
    raise SetupError(f"{path} {cause}; pass --overwrite to replace it, or change -o")
