"""A job: a file of rows through a model, with its settings.

The engine is imported only once the files are found in order, so a mistake in them is told at once.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..config.options import Options
from ..engine.stats import Stats
from ..requests.rows import Failure
from .destination import Destination
from .planning import Planner
from .progress import Progress
from .readers import open_reader
from .reading import Reading
from .source import Shard, Source

if TYPE_CHECKING:
    from .survey import Survey


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Path | None  # None is standard input
    output: Path | None  # None is standard output
    model: str
    options: Options
    reading: Reading = field(default_factory=Reading)
    limit: int | None = None
    shard: Shard | None = None
    overwrite: bool = False
    replicas: int = 1
    ray_address: str | None = None


class Status:
    """How far a running job has got."""

    def __init__(self, rows: int, progress: Progress, stats: Callable[[], Stats]) -> None:
        self.rows, self.resumed_rows = rows, progress.resumed.rows
        self.progress_path, self.stats = progress.path, stats
        self._totals = progress.totals

    @property
    def saved_rows(self) -> int:
        """By this run and earlier ones."""
        return self._totals.rows


class Observer:
    """Is told what a job does, on the thread that runs it. This one shows nothing."""

    def on_loading(self) -> None:
        """The input has been read through, and the model is next."""

    def on_generating(self, status: Status) -> None:
        """`status` stays up to date."""

    def on_row(self, line: int, failure: Failure | None) -> None:
        """A row is saved; in a survey, a bad one is found."""


class Outcome(NamedTuple):
    stats: Stats
    was_finished: bool  # by an earlier run, so nothing was done


def run_job(job: Job, observer: Observer) -> Outcome:
    """Generate the rows that earlier runs have not, and put the results in place."""
    with _source(job) as source, Destination(job.output, job.input, job.overwrite) as destination:
        observer.on_loading()
        from .running import load_and_run

        return load_and_run(job, source, destination, observer)


def survey_job(job: Job, observer: Observer) -> "Survey":
    """What the job would need. It loads no weights and writes nothing."""
    with _source(job) as source:
        Destination(job.output, job.input, job.overwrite)  # checks that it could be written
        from .running import load_and_survey

        return load_and_survey(job, source, observer)


@contextmanager
def _source(job: Job) -> Iterator[Source]:
    with open_reader(job.input) as reader, closing(Planner()) as planner:
        yield Source(reader, job.reading, job.limit, job.shard, planner)
