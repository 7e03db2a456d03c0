"""`gen run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from . import flags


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
    """Generate a result for every row of a JSONL file. The default mode is auto.

    After any interruption, the same command goes on where it stopped.
    """
    from ..runtime.config.options import Options
    from ..runtime.io.job import Job, run_job, survey_job
    from ..runtime.io.names import usual_output
    from ..runtime.io.source import Shard
    from .console import reported_failures
    from .progress import RunDisplay, SurveyDisplay
    from .run_report import show_finished, show_summary, show_survey

    with reported_failures():
        preset, settings = flags.one_preset(shared), flags.engine_settings(shared | {"n": n})
        options = Options.for_job(preset, settings)
        part = None if shard is None else Shard.parse(shard)
        input_path = _path(source)
        usual = input_path and usual_output(input_path, part)
        job = Job(
            input=input_path,
            output=usual if output is None else _path(output),
            model=model,
            options=options,
            reading=flags.reading(shared),
            limit=shared["limit"],
            shard=part,
            overwrite=overwrite,
            replicas=data_parallel_size,
            ray_address=ray_address,
        )
        if dry_run:
            show_survey(found := survey_job(job, SurveyDisplay()))
            failures = found.bad_rows
        else:
            with RunDisplay() as display:
                stats, was_finished = run_job(job, display)
            (show_finished if was_finished else show_summary)(stats, job.output)
            failures = stats.failed_rows
    raise typer.Exit(1 if failures else 0)


def _path(name: str) -> Path | None:
    return None if name == "-" else Path(name)
