"""`gen run`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..runtime.errors import SetupError
from . import flags

if TYPE_CHECKING:
    from ..runtime.io.inputs import Input
    from ..runtime.io.row_template import RowTemplate
    from ..runtime.io.source import Shard


@flags.with_shared
def run(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="INPUT...",
            help="JSONL, CSV, TSV, JSON or Parquet files, a folder, or - for standard input.",
            show_default=False,
        ),
    ] = None,
    named_sources: Annotated[
        list[str] | None,
        typer.Option("-i", "--input-file", metavar="INPUT", help="The same, as in vLLM."),
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="A Hugging Face data set, or its folder.")
    ] = None,
    subset: Annotated[str | None, typer.Option(metavar="NAME", help="Of the data set.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="Of the data set.")] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="TEXT|@FILE", help="Make the prompt from a row's {{ fields }}."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            "--output-file",
            metavar="OUT",
            help="A .jsonl, .jsonl.gz or .parquet file, or -.  [default: INPUT with .out.jsonl]",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace finished results, or another job's rows.")
    ] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run a finished job's failed rows again.")
    ] = False,
    extend: Annotated[
        bool, typer.Option("--extend", help="Run only the rows that were added at the end.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and count the rows; load no weights.")
    ] = False,
    n: Annotated[int | None, typer.Option("--n", help="Samples for each row.")] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Take every Nth row, from row I; I from 0.")
    ] = None,
    data_parallel_size: Annotated[
        int,
        typer.Option(
            "--data-parallel-size",
            "-dp",
            min=1,
            max=4096,
            metavar="N",
            help="Engines, each a Ray actor.",
        ),
    ] = 1,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run them on this Ray cluster.")
    ] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    **shared: Any,
) -> None:
    """Generate a result for every row of the input. The default mode is auto.

    After any interruption, the same command goes on where it stopped.
    """
    from ..runtime.config.options import Options
    from ..runtime.io.job import Job, run_job, survey_job
    from ..runtime.io.revision import Revision
    from ..runtime.io.source import Shard
    from .console import reported_failures
    from .progress import RunDisplay, SurveyDisplay
    from .run_report import show_finished, show_summary, show_survey

    with reported_failures():
        preset, settings = flags.one_preset(shared), flags.engine_settings(shared | {"n": n})
        options = Options.for_job(preset, settings)
        part = None if shard is None else Shard.parse(shard)
        names = [*(sources or []), *(named_sources or [])]
        job = Job(
            input=_input(names, dataset, subset, split),
            output=_output(output, names, part),
            model=model,
            options=options,
            reading=flags.reading(shared),
            template=None if template is None else _template(template),
            limit=shared["limit"],
            shard=part,
            overwrite=overwrite,
            revision=Revision(retry_failed, extend),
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


def _input(names: list[str], dataset: str | None, subset: str | None, split: str | None) -> "Input":
    from ..runtime.io.inputs import Input

    if bool(names) == (dataset is not None):
        raise SetupError("give either an INPUT, or --dataset")
    if dataset is not None:
        return Input(f"the data set {dataset}", (), dataset, subset, split)
    if subset or split:
        raise SetupError("--subset and --split choose rows of a --dataset")
    if "-" in names and len(names) > 1:
        raise SetupError("standard input cannot be one of several inputs")
    return Input.of(*(Path(name) for name in names if name != "-"))


def _output(name: str | None, sources: list[str], shard: "Shard | None") -> Path | None:
    """None is standard output."""
    from ..runtime.io.names import usual_output

    if name == "-" or (name is None and sources == ["-"]):
        return None
    if name is not None:
        return Path(name)
    if len(sources) != 1 or Path(sources[0]).is_dir():
        raise SetupError("several inputs, a folder and --dataset need -o to name the results")
    return usual_output(Path(sources[0]), shard)


def _template(text: str) -> "RowTemplate":
    from ..runtime.io.row_template import RowTemplate

    if not text.startswith("@"):
        flags.warn_of_escapes("--template", [re.sub(r"{[{%].*?[%}]}", "", text)])
    return RowTemplate.of_flag(text)
