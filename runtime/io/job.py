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
from ..errors import SetupError
from ..requests.rows import Failure
from .conversations import prompt_fields
from .destination import Destination
from .identity import Identity
from .inputs import Input, open_reader
from .planning import Planner
from .progress import Progress
from .reading import Reading
from .revision import Revision
from .source import Shard, Source

if TYPE_CHECKING:
    from .row_template import RowTemplate
    from .survey import Survey


@dataclass(frozen=True, kw_only=True)
class Job:
    input: Input
    output: Path | None  # None is standard output
    model: str
    options: Options
    reading: Reading = field(default_factory=Reading)
    template: "RowTemplate | None" = None
    limit: int | None = None
    shard: Shard | None = None
    overwrite: bool = False
    revision: Revision = field(default_factory=Revision)
    replicas: int = 1
    ray_address: str | None = None

    def __post_init__(self) -> None:
        if any(self.revision) and self.overwrite:
            raise SetupError("--retry-failed and --extend keep rows, and --overwrite drops them")
        if any(self.revision) and not self.output:
            raise SetupError("--retry-failed and --extend go on from a file; name it with -o")
        if self.template and self.reading.prompt_field != "prompt":
            raise SetupError("give --template or --prompt-field, not both")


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
    with (
        Destination(job.output, job.input.files, job.overwrite) as destination,
        _source(job, destination.earlier_jobs() if job.revision.extends else []) as source,
    ):
        observer.on_loading()
        from .running import load_and_run

        return load_and_run(job, source, destination, observer)


def survey_job(job: Job, observer: Observer) -> "Survey":
    """What the job would need. It loads no weights and writes nothing."""
    Destination(job.output, job.input.files, job.overwrite)  # checks that it could be written
    with _source(job, []) as source:
        from .running import load_and_survey

        return load_and_survey(job, source, observer)


@contextmanager
def _source(job: Job, extended: list[Identity]) -> Iterator[Source]:
    wanted = job.template.fields if job.template else frozenset(prompt_fields(job.reading))
    digests = [str(identity.get("input")) for identity in extended]
    with open_reader(job.input, wanted) as reader, closing(Planner()) as planner:
        yield Source(reader, job.reading, job.limit, job.shard, planner, job.template, digests)
