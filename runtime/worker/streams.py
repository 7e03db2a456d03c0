"""When work happens: at once on the CPU, or queued on a CUDA stream and replayed from graphs."""

import gc
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# cuBLAS keeps a workspace for good on each stream that it meets, so streams are used again.
_SPARE_STREAMS = defaultdict[torch.device, list["torch.cuda.Stream"]](list)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """A copy on the device, queued without waiting for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which is filled once the stream gets that far."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return copy.copy_(tensor, non_blocking=True)


class Immediate:
    replays = 0

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def run(self, key: Hashable | None, work: Callable[[], None]) -> None:
        work()

    def mark(self) -> Callable[[], float]:
        now = time.perf_counter()
        return lambda: now

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
        return lambda: seconds


class Queued:
    def __init__(self, device: torch.device) -> None:
        self.replays = 0
        spare = _SPARE_STREAMS[device]
        self._stream = spare.pop() if spare else torch.cuda.Stream(device)
        weakref.finalize(self, spare.append, self._stream)
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        # Graphs run one at a time and keep nothing of their own, so all share one pool.
        self._pool = torch.cuda.graph_pool_handle()

    def active(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def run(self, key: Hashable | None, work: Callable[[], None]) -> None:
        """Queue `work`. With a key, the work must be the same whenever the key is."""
        if graph := self._graphs.get(key):
            graph.replay()
            self.replays += 1
            return
        work()  # also compiles what the capture needs
        if key is not None:
            self._graphs[key] = self._capture(work)

    def mark(self) -> Callable[[], float]:
        """A function that waits for all that has been queued so far, and tells when that ended."""
        event = self._stream.record_event()

        def wait() -> float:
            event.synchronize()
            return time.perf_counter()

        return wait

    def timed(self, work: Callable[[], None]) -> Callable[[], float]:
        """Queue `work`. Once a later mark has passed, the function tells its seconds."""
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._stream.record_event(began)
        work()
        self._stream.record_event(ended)
        return lambda: began.elapsed_time(ended) / 1000

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not torch.cuda.graph(), which would wait for the device and empty the allocator."""
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as undo:
            if gc.isenabled():  # collecting another engine's graphs would spoil the capture
                gc.disable()
                undo.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            undo.callback(graph.capture_end)
            work()
        return graph
