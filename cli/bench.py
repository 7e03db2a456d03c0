"""`gen bench`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..presets import shipped
from . import flags

Count = Annotated[int | None, Option(min=1, metavar="N", help="Overrides the workload's.")]


@flags.with_shared
def bench(
    source: Annotated[
        Path | None, Argument(metavar="[INPUT]", help="Time your own JSONL file of prompts.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(metavar="NAME_OR_FILE", help=f"May be repeated: {', '.join(shipped('workloads'))}."),
    ] = None,
    model: Annotated[
        str | None, Option("-m", "--model", metavar="NAME", help="Hub name or folder.")
    ] = None,
    shape: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help=f"Random weights: {', '.join(shipped('shapes'))}."),
    ] = None,
    input_len: Count = None,
    output_len: Count = None,
    num_prompts: Count = None,
    repeats: Count = None,
    apart: Annotated[
        bool, Option("--apart", help="Prefill every row first, then time the decode steps.")
    ] = False,
    random_cache: Annotated[
        bool, Option("--random-cache", help="As --apart, with random values in place of prefill.")
    ] = False,
    prefill_density: Annotated[
        float | None,
        Option(metavar="D", help="For random weights: sparse prefill reads this share of blocks."),
    ] = None,
    kernels: Annotated[bool, Option("--kernels", help="Time each kernel alone.")] = False,
    profile: Annotated[bool, Option("--profile", help="Split a step by kind of work.")] = False,
    output_json: flags.ReportFile = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw step time against context length.")
    ] = None,
    **shared: Any,
) -> None:
    """Measure speed, in --dense, --sparse and auto unless modes or presets are named."""
    from ..runtime.bench.measure import Extras
    from ..runtime.bench.selection import Choice
    from ..runtime.bench.suite import run_suite
    from ..runtime.config.options import DEFAULT_ARMS
    from .bench_report import show
    from .console import reported_failures, say

    with reported_failures():
        choice = Choice(
            names=workload or [],
            presets=flags.chosen_presets(shared) or ["dense", *DEFAULT_ARMS],
            settings=flags.engine_settings(shared | {"prefill_density": prefill_density}),
            model=model,
            shape=shape,
            sizes={"input_len": input_len, "output_len": output_len, "num_prompts": num_prompts},
            repeats=repeats,
            apart=apart or random_cache,
            source=source,
            reading=flags.reading(shared),
            limit=shared["limit"],
            default_model=os.environ.get("GEN_MODEL") or flags.DEFAULT_MODEL,
        )
        extras = Extras(random_cache, profile, plot is not None, kernels)
        run_suite(choice, extras, output_json, plot, on_stage=say, on_report=show)
