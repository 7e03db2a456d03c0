"""The table of `gen eval`."""

from ..runtime.eval.report import Report
from .console import printable
from .tables import number, report_console, table


def show(report: Report) -> None:
    out, outcomes = report_console(), list(report.modes.values())
    out.print(printable(f"{report.model} on {outcomes[0].device}"))
    rows = [
        [line.task, line.metric, *(_score(*score) for score in line.scores)]
        for line in report.lines()
    ]
    out.print(table(["task", "metric"], map(printable, report.modes), rows))
    out.print("A figure after ± is the harness's standard error.")
    for name, outcome in report.modes.items():
        note = f"{name}: {outcome.elapsed_s:,.1f} s, {outcome.output_tokens:,} tokens generated"
        if outcome.mode != "dense":
            note += f", {outcome.sparse_tokens:,} decoded from a part of the cache"
        if outcome.prefill_read_fraction < 1:
            note += f"; sparse prefill read {outcome.prefill_read_fraction:.0%} of the blocks"
        out.print(printable(note))


def _score(value: float, error: float | None) -> str:
    return number(value, 4) + ("" if error is None else f" ± {number(error, 4)}")
