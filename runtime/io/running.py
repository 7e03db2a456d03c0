"""From a job whose files are open to its results: the model is loaded, and the rows go through."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Protocol

import msgspec

from ...models.lora.fitting import check_adapters
from ...models.model import Outline
from ..config.options import Options
from ..engine.core import Engine, check_options
from ..engine.loading import checkpoint_failures, load_weights, read_outline
from ..engine.precision import settle_precision
from ..engine.stats import Stats
from ..errors import log
from ..modes.table import settle_mode
from ..parallel.replicas.cluster import Cluster
from ..parallel.replicas.messages import ReplicaConfig
from ..parallel.replicas.pool import ReplicaPool
from ..requests.fields import OF_FORMAT_1, USUAL, WITH_TOOLS, Dialect
from ..requests.intake import Intake
from ..requests.rows import Request, Result, is_cut_off, output_tokens
from .batch_api import first_failure
from .destination import Destination
from .forms import Form, input_line
from .identity import PREAMBLES, Identity, began_in_format_1, identify
from .inheritance import inherit
from .job import Job, Observer, Outcome, Status
from .json_lines import encode
from .records import Lengths, MaxLens, Record, lengths_for
from .row_warnings import JobSettings, RowWarnings
from .source import Source
from .survey import Survey, survey


class Producer(Protocol):
    """An engine, or a pool of replicas."""

    @property
    def model(self) -> Outline: ...

    @property
    def stats(self) -> Stats: ...

    def generate(self, requests: Iterable[Request]) -> Iterator[Result]: ...


@dataclass(slots=True)
class _RunningRow:
    form: Form
    lengths: Lengths
    results: list[Result] = field(default_factory=list)  # of those of its prompts that have ended


def load_and_run(job: Job, source: Source, destination: Destination, observer: Observer) -> Outcome:
    began, placement, progress = time.perf_counter(), job.options.placement, destination.progress
    with _cluster(job) as cluster:
        device = cluster.device(placement.device) if cluster else None
        outline = read_outline(job.model, placement, device=device)
        options = settle_mode(job.options, outline)
        options = settle_precision(options, outline, cluster.has_fp8_units if cluster else None)
        max_len = check_options(outline, options).mode.max_len
        identify_with = partial(identify, source, outline, _fingerprint(outline))
        options, identity = inherit(options, destination, identify_with)
        identity.setdefault("date", _date_of(job, destination, identity))
        options = _with_date(options, identity["date"])
        intake = Intake(outline, options)
        source.read_as(OF_FORMAT_1 if began_in_format_1(identity) else _dialect(options))
        if any(job.revision):
            job.revision.apply(destination, source, identity, intake)
        if stats := destination.claim(identity):
            _warn_of_other_limit(stats, max_len)
            return Outcome(stats, was_finished=True)

        source.warnings = _warnings(job, outline)
        progress.resume(identity, source, intake)
        reorders = options.capacity.prefix_caching
        counts_preambles = options.mode != "auto" or PREAMBLES in identity
        source.plan(intake.sampling, outline.config.context, reorders, counts_preambles)

        rows = len(source) - progress.resumed.rows
        if cluster:
            config = ReplicaConfig.of(outline, identity["model"], options, rows, cluster)
            engine = ReplicaPool(cluster, outline, config)
        else:
            model = load_weights(outline, options.placement)
            engine = Engine(model, options, time.perf_counter() - began)
            engine.warm_up(rows)
        observer.on_generating(Status(len(source), progress, lambda: engine.stats))
        stats = run_file(source, destination, identity, engine, intake, observer)
    return Outcome(stats, was_finished=False)


def load_and_survey(job: Job, source: Source, observer: Observer) -> Survey:
    outline = read_outline(job.model, job.options.placement)
    with checkpoint_failures(outline.name):
        check_adapters(outline, job.options.placement.quantization)
    source.warnings = _warnings(job, outline)
    source.read_as(_dialect(job.options))
    return survey(
        source, outline, job.options, lambda bad: observer.on_row(input_line(bad), bad.error)
    )


def run_file(
    source: Source,
    destination: Destination,
    identity: Identity,
    engine: Producer,
    intake: Intake,
    observer: Observer,
) -> Stats:
    """Generate the rows that the progress file lacks, then put all of them in order."""
    progress, running = destination.progress, dict[int, _RunningRow]()

    def take(result: Result) -> None:
        row = running[line := input_line(result)]
        row.results.append(result)
        if len(row.results) == row.form.prompts:
            save(line, running.pop(line))

    def save(line: int, row: _RunningRow) -> None:
        results = sorted(row.results, key=lambda result: result.line)
        failure, place = first_failure(results), source.place_of(line)
        assert place is not None, "the row came from this source"
        counted = [] if failure else results
        record = Record(
            line=line,
            failed=failure is not None,
            truncated=any(map(is_cut_off, counted)),
            prompt_tokens=sum(result.prompt_tokens for result in counted),
            output_tokens=sum(map(output_tokens, counted)),
            max_model_len=MaxLens.of_results(row.lengths, results, intake.max_len),
            input_crc32=source.checksum_at(line),
            result=msgspec.Raw(encode(row.form.answer(results, engine.model))),
        )
        progress.append(place, record)
        observer.on_row(line, failure)

    def requests() -> Iterator[Request]:
        for row, form in source.rows(skips=progress.has):
            if isinstance(row, Request):
                entry = _RunningRow(form, lengths_for(row, intake.sampling))
                running.setdefault(input_line(row), entry)
                yield row
            else:
                save(row.line, _RunningRow(form, Lengths(0, False), [row]))

    progress.begin(identity, len(source))
    for result in engine.generate(requests()):
        take(result)
    # The engine counts prompts and not rows, and only those of this run.
    stats, totals = engine.stats, progress.totals
    stats.rows, stats.resumed_rows = totals.rows, progress.resumed.rows
    stats.failed_rows, stats.truncated_rows = totals.failed_rows, totals.truncated_rows
    stats.prompt_tokens, stats.good_rows_checksum = totals.prompt_tokens, totals.good_rows_checksum
    stats.output_tokens += progress.resumed.output_tokens
    stats.input_lines = source.lines.packed() if source.shard else None
    destination.finish(identity, stats)
    return stats


def _cluster(job: Job) -> AbstractContextManager[Cluster | None]:
    is_alone = job.replicas == 1 and job.ray_address is None
    return nullcontext() if is_alone else Cluster(job.ray_address, job.replicas)


def _fingerprint(outline: Outline) -> str:
    assert outline.checkpoint, "a file is run on a checkpoint"
    with checkpoint_failures(outline.name):
        return outline.checkpoint.fingerprint()


def _date_of(job: Job, destination: Destination, identity: Identity) -> str:
    """The day on which the job began."""
    progress = destination.progress
    is_new = job.overwrite and not progress.is_of(identity)
    days = [] if is_new else [earlier.get("date") for earlier in destination.earlier_jobs()]
    return next(filter(None, days), str(date.today()))


def _with_date(options: Options, day: str) -> Options:
    """One day for the whole job, so that neither midnight nor a replica's clock moves it."""
    return msgspec.structs.replace(options, sampling=options.sampling | {"date": day})


def _dialect(options: Options) -> Dialect:
    dialect = WITH_TOOLS if options.sampling.get("tools") else USUAL
    return dialect._replace(adapters=frozenset(options.placement.lora))


def _warnings(job: Job, outline: Outline) -> RowWarnings:
    sampling = job.options.sampling_over(outline.generation_config)
    chosen = frozenset(job.options.sampling)
    return RowWarnings(JobSettings(outline.name, sampling, chosen, outline.adapters.are_all_named))


def _warn_of_other_limit(finished: Stats, max_len: int) -> None:
    if (was := finished.settings.get("max_model_len", max_len)) != max_len:
        log.warning("the job was finished with a --max-model-len of %s, not %s", was, max_len)
