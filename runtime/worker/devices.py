"""Where a model runs, and on which kernels."""

import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from ...kernels.backend import Kernels
from ..errors import SetupError
from .toolchain import build_failures, start_cuda, start_triton


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not start_cuda() and name == "auto":
        return torch.device("cpu")
    index, present = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= present:
        raise SetupError(f"--device {name} was asked for, but torch sees {present} CUDA devices")
    return torch.device("cuda", index)


def choose_kernels(backend: str, device: torch.device) -> Kernels:
    if backend == "torch" or (backend == "auto" and device.type == "cpu"):
        return Kernels("torch")
    if not find_spec("triton"):
        raise SetupError("Triton is not installed; install it, or pass --backend torch")
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("on the CPU, Triton runs only in its interpreter: set TRITON_INTERPRET=1")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise SetupError("the Triton kernels need an Ampere GPU or newer; pass --backend torch")
    if os.environ.get("TRITON_INTERPRET") != "1":
        start_triton()
    return Kernels("triton")


def await_device(device: torch.device) -> None:
    """All of its streams: steps run on one of their own."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """Give an earlier engine's cache back, or new weights are carved out of it and pin it all."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def device_failures() -> Iterator[None]:
    try:
        with build_failures():
            yield
    except torch.OutOfMemoryError:
        raise SetupError(
            "the GPU ran out of memory; lower --gpu-memory-utilization or --max-num-batched-tokens"
        ) from None
    except RuntimeError as error:
        if "CUDA" not in str(error):  # Triton and cuBLAS have no error type of their own
            raise
        raise SetupError(f"the GPU failed: {str(error).splitlines()[0]}") from error


def rank_devices(first: torch.device, ranks: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * ranks
    if first.index + ranks > (present := torch.cuda.device_count()):
        raise SetupError(
            f"--tensor-parallel-size {ranks} needs that many GPUs from {first} on, "
            f"but torch sees {present}"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
