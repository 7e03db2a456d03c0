"""Several workloads in several modes, each model loaded once."""

from collections.abc import Iterator
from importlib.metadata import version

import torch

from ..config.options import Options
from ..config.settings import Placement
from ..engine.core import Engine
from ..engine.loading import load_weights
from ..modes.table import settle_modes
from ..requests.rows import Request
from ..worker.devices import choose_device, describe
from .floor import measure_ceilings
from .measure import PROBE_STEPS, Extras, measure
from .report import Ceilings, Measurement, Report
from .workloads import Workload, random_requests, read_subject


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
    modes: list[Options],
    ceilings: Ceilings,
    extras: Extras,
    requests: list[Request] | None = None,
) -> Iterator[Measurement]:
    """Without `requests`, the workload's lengths are filled with random tokens."""
    lengths = workload.lengths()
    context = max(map(sum, lengths)) + PROBE_STEPS + 2
    outline = read_subject(workload, modes[0].placement, context)
    modes = settle_modes(modes, outline.config)
    model = load_weights(outline, modes[0].placement)
    requests = requests or random_requests(lengths, model.vocabulary)
    for options in modes:
        yield measure(name, workload, requests, Engine(model, options), ceilings, extras)
