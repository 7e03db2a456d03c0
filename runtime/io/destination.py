"""A job's files, and what may be done to those that are there already."""

import gzip
import hashlib
import re
import sys
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn, Self

import msgspec

from ..engine.stats import Stats
from ..errors import SetupError
from .progress import UNREADABLE, Progress, changed_settings
from .writing import check_writable, replacing, write_json

BY_CONTENT = {"input": "the input's rows", "model": "the model's files"}


def beside(name: str, suffix: str) -> str:
    """`suffix` in place of .jsonl or .jsonl.gz."""
    return re.sub(r"(\.jsonl)?(\.gz)?$", "", name, count=1, flags=re.IGNORECASE) + suffix


class Destination:
    """A path of None is standard output. Another run is locked out for as long as this is open."""

    def __init__(self, path: Path | None, source: Path | None, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self._stdout = sys.stdout  # before Ray's is diverted
        self._progress_path = None
        if path:
            check_writable(path, source)
            self._stats_path = path.with_name(beside(path.name, ".stats.json"))
            self._progress_path = path.with_name(path.name + ".partial")
            check_writable(self._stats_path, source)
            check_writable(self._progress_path, source)

    def __enter__(self) -> Self:
        self.progress = Progress(self._progress_path)
        try:
            self.progress.load()
            if self.progress.is_foreign and not self._overwrite:
                _refuse(self._progress_path, "is no progress file that this release can read")
            self._finished = self._find_finished()
        except BaseException:
            self.progress.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()

    def claim(self, job: dict[str, Any]) -> Stats | None:
        """Refuse if another job's rows are here. Returns this job's stats if it is finished."""
        if finished := self._finished:
            self._check_same(self.path, finished.job or {}, job)
            if self.progress.is_of(job):  # the run ended just before it could remove it
                self.progress.discard()
        elif self.progress.job and not self._overwrite:
            self._check_same(self._progress_path, self.progress.job, job)
        return finished

    def finish(self, stats: Stats) -> None:
        if self.path is None:
            self._stdout.buffer.writelines(self.progress.in_order())
            self._stdout.buffer.flush()
        else:
            self.replace(self.progress.job, stats, self.progress.in_order())

    def replace(self, job: dict[str, Any] | None, stats: Stats, results: Iterable[bytes]) -> None:
        """Put the results of a whole job in place, with their stats."""
        assert self.path, "standard output has no place"
        self._find_finished()  # someone may have put a file there since
        with replacing(self.path) as file:
            is_gzip = self.path.suffix.lower() == ".gz"
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_gzip else nullcontext(file) as out:
                out.writelines(results)
            file.flush()
            # The stats come first: they are how a later run knows the results to be ours.
            stats.job, stats.results_sha256 = job, digest_of(Path(file.name))
            write_json(self._stats_path, stats)
        self.progress.discard()

    def _find_finished(self) -> Stats | None:
        """The stats of the results that are there. Refuses files that we did not write."""
        if self.path is None or self._overwrite:
            return None
        stats = None
        with suppress(FileNotFoundError, *UNREADABLE):
            stats = msgspec.json.decode(self._stats_path.read_bytes(), type=Stats)
        if not self.path.exists():
            if stats is None and self._stats_path.exists():
                _refuse(self._stats_path, "exists")
            return None
        if stats is None or stats.results_sha256 is None:
            _refuse(self.path, "exists")
        if stats.results_sha256 != digest_of(self.path):
            _refuse(self.path, "has been changed since it was generated")
        return stats

    def _check_same(self, path: Path | None, stored: dict[str, Any], job: dict[str, Any]) -> None:
        changes = [
            BY_CONTENT.get(name) or f"{name} (was {_shown(was)}, now {_shown(job[name])})"
            for name, was in changed_settings(stored, job).items()
        ]
        if changes:
            _refuse(path, f"is of another job. What has changed: {', '.join(changes)}")


def _refuse(path: Path | None, cause: str) -> NoReturn:
    raise SetupError(f"{path} {cause}; pass --overwrite to replace it, or change -o")


def _shown(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 60 else text[:57] + "..."


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
