"""Splits decode steps among the kinds of work in them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.profiler import ProfilerActivity, profile

from ...kernels.backend import Kernels
from ..engine.core import Engine
from ..requests.rows import Request
from .runs import run_apart

# By a part of the name of a GPU kernel, or of an operation on the CPU; the first match counts.
KINDS = {
    "rectification": ("_attend_tile", "short_pass", "extend", "_convolve"),
    "attention": ("_attend_runs", "decode", "delta_step"),
    "eviction": ("remember", "total_keys", "weigh_keys", "_read_keys", "blend", "_move", "move_"),
    "selection": ("summarize", "encode", "score", "_weigh_blocks", "_sum_shares", "_top", "top_"),
    "sampling": ("process_logits", "sample", "verify"),
    "weights": ("_product", "linear", "mix_experts", "gemm", "gemv", "nvjet", "cutlass", "splitK"),
}
SMALL, GAPS = "small operations", "host gaps"


class Event(NamedTuple):
    start: float
    end: float
    name: str


def profile_step(engine: Engine, requests: list[Request], steps: int) -> dict[str, float]:
    """Milliseconds in a mean step, over a cache of random values."""
    decoder = engine.model.decoder
    events: list[Event] = []
    is_gpu = decoder.device.type == "cuda"
    recorder = _device_events(events) if is_gpu else _host_events(events, decoder.kernels)
    run_apart(engine, requests, steps, random_cache=True)
    run_apart(engine, requests, steps, random_cache=True, around_decoding=recorder)
    seconds = attribute(events)
    if engine.stats.mode == "evict":  # its top-k is the one that selects tokens for an indexer
        seconds["eviction"] += seconds["selection"]
        seconds["selection"] = 0.0
    return {kind: 1000 * seconds[kind] / steps for kind in (*KINDS, SMALL, GAPS)}


def attribute(events: list[Event]) -> dict[str, float]:
    """Seconds of each kind. Kernels overlap, so each gets the time by which it moves the end on.

    Every row rectifies at once, so all from a rectifying kernel to the next that decodes is that.
    So is the check of drafts.
    """
    seconds: dict[str, float] = dict.fromkeys((*KINDS, SMALL, GAPS), 0.0)
    clock, is_rectifying = min(events).start, False
    for start, end, name in sorted(events):
        kind = next((kind for kind in KINDS if any(part in name for part in KINDS[kind])), SMALL)
        if kind in ("rectification", "attention", "selection"):
            is_rectifying = kind == "rectification"
        seconds[GAPS] += max(start - clock, 0)
        seconds["rectification" if is_rectifying else kind] += max(end - max(start, clock), 0)
        clock = max(clock, end)
    return seconds


@contextmanager
def _device_events(events: list[Event]) -> Iterator[None]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as recording:
        yield
    events += [
        Event(event.time_range.start / 1e6, event.time_range.end / 1e6, event.name)
        for event in recording.events() or ()
        if event.device_type.name == "CUDA"
    ]


@contextmanager
def _host_events(events: list[Event], kernels: Kernels) -> Iterator[None]:
    def recorded(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = operation(*args, **options)
            events.append(Event(start, time.perf_counter(), name))
            return result

        return call

    operations = {name: value for name, value in vars(kernels).items() if callable(value)}
    vars(kernels).update({name: recorded(name, value) for name, value in operations.items()})
    try:
        yield
    finally:
        vars(kernels).update(operations)
