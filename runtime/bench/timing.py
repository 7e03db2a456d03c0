"""Timing a small piece of device work."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

ROUNDS = 5
ROUND_S = 0.01


def seconds_per_call(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The median time of a call. Give calls on different data, or the cache is what is timed.

    On a GPU the calls are replayed from a graph, as they are in a decode step.
    """

    def run_all() -> None:
        for call in calls:
            call()

    if device.type != "cuda":
        run_all()
        return statistics.median(_wall_time(run_all) for _ in range(ROUNDS)) / len(calls)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        run_all()
    with torch.cuda.graph(graph, stream=stream):
        run_all()
    replays = int(ROUND_S / _device_time(graph.replay, 1)) + 1
    return statistics.median(_device_time(graph.replay, replays) for _ in range(ROUNDS)) / len(
        calls
    )


def _wall_time(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _device_time(work: Callable[[], None], times: int) -> float:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # so that the timed ones are queued behind it, with no wait for the host
    began.record()
    for _ in range(times):
        work()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1000 / times
