"""Runs what `gen bench` was asked for, and shows and saves the report."""

from pathlib import Path

from ..runtime.bench.kernel_times import time_kernels
from ..runtime.bench.measure import Extras
from ..runtime.bench.plot import save_plot
from ..runtime.bench.report import Report
from ..runtime.bench.selection import Choice
from ..runtime.bench.suite import measure_modes, new_report
from ..runtime.bench.workloads import Workload
from ..runtime.config.settings import fp8_flags
from ..runtime.errors import SetupError
from ..runtime.io.writing import write_json
from ..runtime.worker.devices import choose_device
from .console import printable, say
from .tables import number, report_console, table


def run_and_report(
    choice: Choice,
    extras: Extras,
    kernels: bool,
    output_json: Path | None,
    plot: Path | None,
) -> None:
    placement = choice.modes(Workload())[0].placement
    device = choose_device(placement.device)
    workloads = {} if kernels and choice.is_empty else choice.workloads(device.type)
    if plot and not workloads:
        raise SetupError("--plot needs a workload; --kernels alone has nothing to draw")
    requests = choice.requests()
    report = new_report(placement)
    try:
        if kernels:
            say("Timing the kernels")
            report.kernels += time_kernels(placement)
        for name, workload in workloads.items():
            say(f"Running {name}")
            modes = choice.modes(workload)
            for result in measure_modes(name, workload, modes, report.ceilings, extras, requests):
                report.results.append(result)
    finally:
        # What was measured before a failure is kept.
        if report.results or report.kernels:
            _show(report)
            if output_json:
                write_json(output_json, report)
    if plot:
        save_plot(report, plot)


def _show(report: Report) -> None:
    out = report_console()
    out.print(
        f"{report.device}: copies {report.ceilings.bytes_per_s / 1e9:,.0f} GB/s, "
        f"multiplies {report.ceilings.flops_per_s / 1e12:,.2f} TFLOP/s"
    )
    if report.kernels:
        rows = (
            [
                k.kernel,
                k.size,
                number(k.microseconds, 1),
                number(k.bytes_per_s, 0, 1e9),
                number(k.flops_per_s, 2, 1e12),
            ]
            for k in report.kernels
        )
        out.print(table(["kernel", "size"], ["µs", "GB/s", "TFLOP/s"], rows))
    if report.results:
        figures = [
            "output\ntok/s",
            "prefill\ntok/s",
            "ms per\nstep",
            "spread",
            "over\nfloor",
            "cache\nread",
            "peak\ncache",
            "peak\nGiB",
        ]
        rows = (
            [
                result.workload,
                result.mode,
                number(result.output_tokens_per_s),
                number(result.prefill_tokens_per_s),
                number(result.decode_ms_per_step, 2),
                f"{result.spread:.1%}" if len(result.seconds) > 1 else "-",
                f"{result.floor_ratio:.2f}x",
                f"{result.kv_read_fraction:.0%}",
                number(result.peak_row_tokens),
                number(result.peak_memory_bytes, 1, 2**30),
            ]
            for result in report.results
        )
        out.print(table(["workload", "mode"], figures, rows))
        out.print("Peak cache is of one row, in tokens.")
    for result in report.results:
        if result.tokens_per_round:
            cost = f" in {result.ms_per_round:.1f} ms" if result.ms_per_round else ""
            gain = f"a round of drafts gave {result.tokens_per_round:.1f} tokens{cost}"
            out.print(printable(f"{result.workload}, {result.mode}: {gain}."))
        if result.eviction_share:
            cost = f"scoring and compaction took {result.eviction_share:.1%} of the time"
            out.print(printable(f"{result.workload}, {result.mode}: {cost}."))
    if any(result.tokens_per_round for result in report.results):
        out.print(
            "A step is then a token kept. Random weights or prompts say nothing of how many are."
        )
    for flag in sorted({flag for result in report.results for flag in fp8_flags(result.settings)}):
        out.print(f"With {flag}.")
    if any(result.random_cache for result in report.results):
        out.print("The cache held random values: nothing was prefilled.")
    if any(result.workload.endswith("*") for result in report.results):
        out.print("* Changed by flags.")
    if profiles := [(result, result.profile_ms) for result in report.results if result.profile_ms]:
        rows = (
            [result.workload, result.mode, *(number(ms, 2) for ms in profile.values())]
            for result, profile in profiles
        )
        out.print(
            "Milliseconds in a decode step:", table(["workload", "mode"], profiles[0][1], rows)
        )
