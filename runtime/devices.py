"""Where a model runs, and on which kernels."""

import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from ..kernels.backend import Kernels
from ..models.checkpoint import Checkpoint
from ..models.config import DecoderConfig
from ..models.errors import CheckpointError
from ..models.model import Model, Outline
from ..models.ranks import ALONE, Ranks
from .errors import SetupError
from .parallel.team import Team
from .settings import Placement


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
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
    return Kernels("triton")


def release_memory() -> None:
    """Give an earlier engine's cache back, or new weights are carved out of it and pin it all."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def checkpoint_failures(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise SetupError(f"cannot load {name}: {error}") from None
    except torch.OutOfMemoryError:
        raise SetupError(f"the weights of {name} do not fit in the GPU's free memory") from None


@contextmanager
def device_failures() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            "the GPU ran out of memory; lower --gpu-memory-utilization or --max-num-batched-tokens"
        ) from None
    except RuntimeError as error:
        if "CUDA" not in str(error):  # Triton and cuBLAS have no error type of their own
            raise
        raise SetupError(f"the GPU failed: {str(error).splitlines()[0]}") from error


def read_outline(
    name: str,
    placement: Placement,
    shape: dict[str, Any] | None = None,
    device: torch.device | None = None,
) -> Outline:
    """With `shape`, which stands for a config.json, the weights will be random.

    device: where it will run, if that is on another machine
    """
    device = device or choose_device(placement.device)
    with checkpoint_failures(name):
        if shape is not None:
            return Outline.of_shape(name, shape, device, placement.dtype)
        return Outline.read(Checkpoint(name, placement.revision), device, placement.dtype)


def check_ranks(config: DecoderConfig, ranks: int) -> None:
    def divides(size: int) -> bool:
        return config.heads % size == 0 and 0 in (config.kv_heads % size, size % config.kv_heads)

    if not divides(ranks):
        sizes = ", ".join(map(str, filter(divides, range(1, config.heads + 1))))
        raise SetupError(
            f"--tensor-parallel-size {ranks} cannot share out {config.heads} query heads over "
            f"{config.kv_heads} KV heads evenly; these sizes can: {sizes}"
        )


def rank_devices(first: torch.device, ranks: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * ranks
    if first.index + ranks > (present := torch.cuda.device_count()):
        raise SetupError(
            f"--tensor-parallel-size {ranks} needs that many GPUs from {first} on, "
            f"but torch sees {present}"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(ranks)]


def load_weights(outline: Outline, placement: Placement) -> Model:
    """With tensor parallelism, this starts the other ranks. They last as long as the model."""
    if (size := placement.tensor_parallel_size) == 1:
        return load_share(outline, placement, ALONE, outline.device)
    check_ranks(outline.config, size)
    if outline.checkpoint:
        with checkpoint_failures(outline.name):
            outline.checkpoint.weight_files()  # fetched once, for all
    release_memory()
    team = Team(rank_devices(outline.device, size))
    with team.together("load", replace(outline, tokenizer=None), placement):
        return load_share(outline, placement, team, outline.device)


def load_share(outline: Outline, placement: Placement, ranks: Ranks, device: torch.device) -> Model:
    kernels, quantizes = choose_kernels(placement.backend, device), placement.quantization == "fp8"
    release_memory()
    with device_failures(), checkpoint_failures(outline.name):
        return Model.load(replace(outline, device=device), kernels, quantizes, ranks)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({platform.machine()}, {torch.get_num_threads()} threads)"


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
