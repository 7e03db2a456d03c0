"""`gen run`."""

import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import flags

if TYPE_CHECKING:
    from ..runtime.config.options import Options
    from ..runtime.io.destination import Destination
    from ..runtime.io.source import Source
    from ..runtime.parallel.replicas.cluster import Cluster


@flags.with_shared
def run(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A JSONL file, .gz too, or - for standard input.")
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT",
            help="Result file, or -.  [default: INPUT with .out.jsonl]",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace finished results, or another job's rows.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and count the rows; load no weights.")
    ] = False,
    n: Annotated[int | None, typer.Option("--n", help="Samples for each row.")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Take every Nth row, from row I; I from 0.")
    ] = None,
    data_parallel_size: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Engines, each a Ray actor.")
    ] = 1,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run them on this Ray cluster.")
    ] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    **shared: Any,
) -> None:
    """Generate a result for every row of a JSONL file. The default mode is --sparse.

    After any interruption, the same command goes on where it stopped.
    """
    from ..runtime.config.options import Options, read_preset
    from ..runtime.errors import SetupError
    from ..runtime.io.destination import Destination, beside
    from ..runtime.io.source import Shard, Source
    from .console import reported_failures

    with reported_failures():
        # A mode may be named beside a preset of that mode.
        presets = flags.chosen_presets(shared)
        others, chosen = presets[:-1], presets[-1] if presets else None
        if chosen and others not in ([], [read_preset(chosen).mode]):
            raise SetupError(f"gen run takes one mode, but got {', '.join(others)} and {chosen}")
        options = Options.for_job(chosen, flags.engine_settings(shared | {"n": n}))
        part = None if shard is None else Shard.parse(shard)
        if output is None:
            suffix = f".out.shard-{part.number}-of-{part.total}.jsonl" if part else ".out.jsonl"
            output = "-" if source == "-" else beside(source, suffix)
        source_path, output_path = (None if x == "-" else Path(x) for x in (source, output))

        with Source(source_path, flags.reading(shared), shared["limit"], part) as rows:
            destination = Destination(output_path, source_path, overwrite)
            if dry_run:
                failures = _survey(rows, model, options)
            else:
                with destination, _cluster(ray_address, data_parallel_size) as cluster:
                    failures = _generate(rows, destination, model, options, cluster)
    raise typer.Exit(1 if failures else 0)


def _cluster(address: str | None, replicas: int) -> "AbstractContextManager[Cluster | None]":
    if replicas == 1 and address is None:
        return nullcontext()
    from ..runtime.parallel.replicas.cluster import Cluster

    return Cluster(address, replicas)


def _survey(source: "Source", model: str, options: "Options") -> int:
    from ..runtime.engine.loading import read_outline
    from ..runtime.io.survey import survey
    from .run_report import show_failure, show_survey

    found = survey(source, read_outline(model, options.placement), options, show_failure)
    show_survey(found)
    return found.bad_rows


def _generate(
    source: "Source",
    destination: "Destination",
    model: str,
    options: "Options",
    cluster: "Cluster | None",
) -> int:
    from ..runtime.engine.core import Engine
    from ..runtime.engine.loading import check_ranks, load_weights, read_outline
    from ..runtime.io.identity import identify
    from ..runtime.io.job import run_file
    from ..runtime.modes.table import settle_mode
    from ..runtime.parallel.replicas.messages import ReplicaConfig
    from ..runtime.parallel.replicas.pool import ReplicaPool
    from ..runtime.requests.intake import Intake
    from .console import console
    from .progress import RunDisplay
    from .run_report import show_finished, show_summary

    began, progress = time.perf_counter(), destination.progress
    with console.status("Loading the model"):
        device = cluster.device(options.placement.device) if cluster else None
        outline = read_outline(model, options.placement, device=device)
        check_ranks(outline.config, options.placement.tensor_parallel_size)
        options = settle_mode(options, outline.config)
        Intake(outline, options)  # to refuse bad options before the weights are fetched
        job = identify(source, outline, options)
        if stats := destination.claim(job):
            show_finished(stats, destination.path)
            return stats.failed_rows
        resumed = progress.resumed.rows if progress.is_of(job) else 0
        rows = len(source) - resumed
        if cluster:
            config = ReplicaConfig.of(outline, job["model"], options, rows, cluster)
            engine = ReplicaPool(cluster, outline, config)
        else:
            loaded = load_weights(outline, options.placement)
            engine = Engine(loaded, options, time.perf_counter() - began)
            engine.warm_up(rows)
    with RunDisplay(engine, progress, resumed, len(source)) as display:
        stats = run_file(source, destination, job, engine, display.note)
    show_summary(stats, destination.path)
    return stats.failed_rows
