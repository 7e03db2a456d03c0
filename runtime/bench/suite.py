"""Several workloads in several modes, each model loaded once."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

from ..config.settings import Placement
from ..engine.core import Engine
from ..engine.loading import load_weights
from ..engine.precision import settle_precision
from ..errors import SetupError
from ..io.reports import check_destinations
from ..io.writing import write_json
from ..modes.table import settle_modes
from ..requests.adapters import warn_if_none_is_chosen
from ..requests.rows import Request
from ..worker.devices import choose_device, describe
from .advice import advise
from .floor import measure_ceilings
from .kernel_times import time_kernels
from .measure import PROBE_STEPS, Extras, measure
from .plot import save_plot
from .report import Ceilings, Measurement, Report
from .selection import Choice
from .workloads import Workload, read_subject


def run_suite(
    choice: Choice,
    extras: Extras,
    report_file: Path | None,
    plot_file: Path | None,
    on_stage: Callable[[str], None],
    on_report: Callable[[Report], None],
) -> None:
    check_destinations(choice.source, plot_file, report_file)
    placement = choice.modes(Workload())[0].placement
    device = choose_device(placement.device)
    workloads = {} if extras.kernels and choice.is_empty else choice.workloads(device.type)
    if plot_file and not workloads:
        raise SetupError("--plot needs a workload; --kernels alone has nothing to draw")
    requests = choice.requests()
    report = new_report(placement)
    try:
        if extras.kernels:
            on_stage("Timing the kernels")
            report.kernels += time_kernels(placement)
        for name, workload in workloads.items():
            on_stage(f"Running {name}")
            first = len(report.results)
            for result in measure_modes(name, workload, choice, report.ceilings, extras, requests):
                report.results.append(result)
                add_speedups(report.results[first:], workload.apart)
        if requests:
            report.advice = advise(report.results)
    finally:
        # What was measured before a failure is kept.
        if report.results or report.kernels:
            on_report(report)
            if report_file:
                write_json(report_file, report)
    if plot_file:
        save_plot(report, plot_file)


def new_report(placement: Placement) -> Report:
    device = choose_device(placement.device)
    packages = ["sparsegen", "torch", "triton"] if device.type == "cuda" else ["sparsegen", "torch"]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return Report(
        device=describe(device),
        versions={name: version(name) for name in packages},
        ceilings=measure_ceilings(device),
    )


def measure_modes(
    name: str,
    workload: Workload,
    choice: Choice,
    ceilings: Ceilings,
    extras: Extras,
    requests: list[Request] | None = None,
) -> Iterator[Measurement]:
    """Without `requests`, the workload's lengths are filled with random tokens."""
    if extras.random_cache and workload.prefix_len:
        raise SetupError(f"--random-cache shares no prefixes, and {name} has some; use --apart")
    modes = choice.modes(workload)
    context = max(map(sum, workload.lengths())) + PROBE_STEPS + 2
    outline = read_subject(workload, modes[0].placement, context)
    modes = [settle_precision(options, outline) for options in settle_modes(modes, outline)]
    model = load_weights(outline, modes[0].placement)
    warm_ups = [requests] if requests else workload.warm_ups(model.vocabulary)
    requests = requests or workload.requests(model.vocabulary)
    warn_if_none_is_chosen((request.lora_name for request in requests), outline)
    for options in modes:
        job = name, workload, requests, warm_ups
        result = measure(*job, Engine(model, options), ceilings, extras)
        result.flag = choice.flag(options, outline)
        yield result


def add_speedups(results: list[Measurement], apart: bool) -> None:
    """Of one workload. Timed apart, lossless mode keeps fewer tokens, so a step's time counts."""

    def cost(result: Measurement) -> float:
        return (apart and result.decode_ms_per_step) or median(result.seconds)

    if dense := next((result for result in results if result.mode == "dense"), None):
        for result in results:
            result.speedup = cost(dense) / cost(result)
