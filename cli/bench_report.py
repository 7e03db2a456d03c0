"""What `gen bench` prints."""

from ..runtime.bench.report import Report
from ..runtime.config.settings import fp8_flags, prefills_sparsely
from .console import printable
from .tables import number, report_console, table


def show(report: Report) -> None:
    out = report_console()
    fp8_rate = report.ceilings.fp8_flops_per_s
    out.print(
        f"{report.device}: copies {report.ceilings.bytes_per_s / 1e9:,.0f} GB/s, "
        f"multiplies {report.ceilings.flops_per_s / 1e12:,.2f} TFLOP/s"
        + (f", or {fp8_rate / 1e12:,.2f} in FP8" if fp8_rate else "")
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
            "peak\nrows",
            "peak\nGiB",
            "speed-\nup",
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
                number(result.peak_running_rows),
                number(result.peak_memory_bytes, 1, 2**30),
                f"{result.speedup:.2f}x" if result.speedup else "-",
            ]
            for result in report.results
        )
        out.print(table(["workload", "mode"], figures, rows))
        out.print("Peak cache is of one row, in tokens. Peak rows are those that ran at once.")
        out.print("The speed-up is over dense: of the whole job, or of a step if timed apart.")
    for result in report.results:
        if result.tokens_per_round:
            cost = f" in {result.ms_per_round:.1f} ms" if result.ms_per_round else ""
            gain = f"a round of drafts gave {result.tokens_per_round:.1f} tokens{cost}"
            out.print(printable(f"{result.workload}, {result.mode}: {gain}."))
        if prefills_sparsely(result.settings) and not result.random_cache:
            read = f"sparse prefill read {result.prefill_read_fraction:.0%} of the blocks"
            read += ", as --prefill-density fixed it" * ("prefill_density" in result.settings)
            out.print(printable(f"{result.workload}, {result.mode}: {read}."))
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
    if report.advice:
        counts = [result.output_tokens for result in report.results]
        if min(counts) < max(counts):
            out.print(f"The modes wrote from {min(counts):,} to {max(counts):,} tokens.")
        out.print(printable(report.advice), soft_wrap=True)
