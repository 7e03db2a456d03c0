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


class Layout(NamedTuple):
    kind: type[Record]
    file: str
    title: str
    heading: str
    label: Callable[..., str]
    figure: str  # a field of the records: a time
    baseline: str  # the mode whose time is divided by the others'


def job_label(job: WholeJob) -> str:
    is_named = job.workload.endswith(f"-{job.shape}")
    name = f"`{job.workload}`" if is_named else f"`{job.workload}` on {job.shape}"
    logprobs = None if job.logprobs is None else f"{job.logprobs} logprobs"
    adapters = job.adapters and f"{job.adapters} adapters"
    return ", ".join(filter(None, [name, job.quantization, logprobs, adapters]))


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
        figure="seconds",
        baseline="vllm",
    ),
    Layout(
        kind=StepTime,
        file=records.STEP_TIMES.name,
        title="Milliseconds for a decode step, and the speed-up over `--dense`",
        heading="Shape, rows x tokens",
        label=step_label,
        figure="ms_per_step",
        baseline="dense",
    ),
]
HEADINGS = {"vllm": "vLLM", "auto": "Default", "dense": "`--dense`", "sparse": "`--sparse`"}


def table(layout: Layout, results: list[Record]) -> Iterator[str]:
    times: dict[str, dict[str, float]] = {}
    for result in results:
        times.setdefault(layout.label(result), {})[result.mode] = getattr(result, layout.figure)
    measured = [result.mode for result in results]
    modes = [m for m in dict.fromkeys([layout.baseline, *HEADINGS, *measured]) if m in measured]

    def cell(row: dict[str, float], mode: str) -> str:
        if mode not in row:
            return ""
        if mode == layout.baseline or layout.baseline not in row:
            return f"{row[mode]:.2f}"
        return f"{row[mode]:.2f} ({row[layout.baseline] / row[mode]:.2f}x)"

    yield line([layout.heading, *(HEADINGS.get(mode, f"`--preset {mode}`") for mode in modes)])
    yield "|---" * (1 + len(modes)) + "|"
    for label, row in times.items():
        yield line([label, *(cell(row, mode) for mode in modes)])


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
