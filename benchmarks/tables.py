"""Prints the docs' Markdown tables of whole jobs and of step times, from benchmarks/results.

    python benchmarks/tables.py [FOLDER]

Where a figure was measured more than once, the latest counts. Each device has its own tables.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import records
from records import Record, StepTime, WholeJob

HEADINGS = {"vllm": "vLLM", "auto": "Default", "dense": "`--dense`", "sparse": "`--sparse`"}


class Layout(NamedTuple):
    kind: type[Record]
    file: str
    title: str
    heading: str
    label: Callable[..., str]
    column: Callable[..., str]
    figure: str  # a field of the records: a time
    baseline: str  # the mode whose time is divided by the others'


def job_label(job: WholeJob) -> str:
    is_named = job.workload.endswith(f"-{job.shape}")
    name = f"`{job.workload}`" if is_named else f"`{job.workload}` on {job.shape}"
    logprobs = None if job.logprobs is None else f"{job.logprobs} logprobs"
    adapters = job.adapters and f"{job.adapters} adapters"
    return ", ".join(filter(None, [name, job.quantization, logprobs, adapters]))


def job_column(job: WholeJob) -> str:
    fixed = "" if job.prefill_density is None else f", at a density of {job.prefill_density:.0%}"
    return mode_column(job) + fixed


def mode_column(result: Record) -> str:
    return HEADINGS.get(result.mode, f"`--preset {result.mode}`")


def step_label(step: StepTime) -> str:
    return ", ".join(
        filter(None, [step.shape, step.quantization, f"{step.rows} x {step.context:,}"])
    )


LAYOUTS = [
    Layout(
        kind=WholeJob,
        file=records.WHOLE_JOBS.name,
        title="Seconds for a whole job, and the speed-up over vLLM",
        heading="Job",
        label=job_label,
        column=job_column,
        figure="seconds",
        baseline="vllm",
    ),
    Layout(
        kind=StepTime,
        file=records.STEP_TIMES.name,
        title="Milliseconds for a decode step, and the speed-up over `--dense`",
        heading="Shape, rows x tokens",
        label=step_label,
        column=mode_column,
        figure="ms_per_step",
        baseline="dense",
    ),
]


def table(layout: Layout, results: list[Record]) -> Iterator[str]:
    times: dict[str, dict[str, float]] = {}
    for result in results:
        row = times.setdefault(layout.label(result), {})
        row[layout.column(result)] = getattr(result, layout.figure)
    baseline, measured = HEADINGS[layout.baseline], [layout.column(result) for result in results]
    columns = [c for c in dict.fromkeys([baseline, *HEADINGS.values(), *measured]) if c in measured]

    def cell(row: dict[str, float], column: str) -> str:
        if column not in row:
            return ""
        if column == baseline or baseline not in row:
            return f"{row[column]:.2f}"
        return f"{row[column]:.2f} ({row[baseline] / row[column]:.2f}x)"

    yield line([layout.heading, *columns])
    yield "|---" * (1 + len(columns)) + "|"
    for label, row in times.items():
        yield line([label, *(cell(row, column) for column in columns)])


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main(folder: Path) -> None:
    layouts = [layout for layout in LAYOUTS if (folder / layout.file).exists()]
    if not layouts:
        sys.exit(f"{folder} has no results; whole_jobs.py and step_times.py write them")
    for layout in layouts:
        results = records.read_records(folder / layout.file, layout.kind)
        for device in dict.fromkeys(result.device for result in results):
            print(f"{layout.title}, on {device}:\n")
            print(*table(layout, [row for row in results if row.device == device]), "", sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else records.RESULTS)
