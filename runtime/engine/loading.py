"""From the name of a model to its weights on one device, or on the ranks of several."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

from ...models.checkpoint import Checkpoint
from ...models.config import DecoderConfig
from ...models.errors import CheckpointError
from ...models.families.overrides import idle_overrides
from ...models.lora.adapter import Adapter, Adapters
from ...models.model import Model, Outline
from ...models.ranks import ALONE, Ranks
from ..config.settings import Placement
from ..errors import SetupError, log
from ..parallel.ranks.group import RankGroup
from ..worker.devices import (
    choose_device,
    choose_kernels,
    device_failures,
    rank_devices,
    release_memory,
)


@contextmanager
def checkpoint_failures(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise SetupError(f"cannot load {name}: {error}") from None
    except torch.OutOfMemoryError:
        raise SetupError(f"the weights of {name} do not fit in the GPU's free memory") from None


def read_outline(
    name: str,
    placement: Placement,
    shape: dict[str, Any] | None = None,
    device: torch.device | None = None,
    warns: bool = True,
) -> Outline:
    """With `shape`, which stands for a config.json, the weights will be random.

    device: where it will run, if that is on another machine
    warns: false for a replica, whose driver has read the same
    """
    device, overrides = device or choose_device(placement.device), placement.hf_overrides
    with checkpoint_failures(name):
        if shape is not None:
            outline = Outline.of_shape(name, shape | overrides, device, placement.dtype)
        else:
            checkpoint = Checkpoint(name, placement.revision, overrides)
            outline = Outline.read(checkpoint, device, placement.dtype)
        if overrides and warns:
            _warn_of_idle(overrides, outline.checkpoint, shape or {})
    return replace(outline, adapters=Adapters(starmap(_read_adapter, placement.lora.items())))


def _warn_of_idle(
    overrides: dict[str, Any], checkpoint: Checkpoint | None, shape: dict[str, Any]
) -> None:
    stored = checkpoint.stored_config() if checkpoint else shape
    overridden = checkpoint.read_json("config.json") if checkpoint else shape | overrides
    for key, meant in idle_overrides(overrides, stored, overridden).items():
        log.warning(
            "--hf-overrides sets %r to no effect: config.json lacks it, and this model does not "
            "read it%s",
            key,
            f"; did you mean {meant!r}?" if meant else "",
        )


def _read_adapter(name: str, source: str) -> Adapter:
    with checkpoint_failures(f"the adapter {source}"):
        return Adapter.read(name, source)


def check_ranks(config: DecoderConfig, ranks: int) -> None:
    for heads, kv_heads in dict.fromkeys((mixer.heads, mixer.kv_heads) for mixer in config.mixers):
        sizes = [n for n in range(1, heads + 1) if heads % n == 0]
        sizes = [n for n in sizes if kv_heads % n == 0 or n % kv_heads == 0]
        if ranks not in sizes:
            raise SetupError(
                f"--tensor-parallel-size {ranks} cannot share out {heads} query heads over "
                f"{kv_heads} KV heads evenly; these sizes can: {', '.join(map(str, sizes))}"
            )


def load_weights(outline: Outline, placement: Placement) -> Model:
    """With tensor parallelism, this starts the other ranks. They last as long as the model."""
    if (size := placement.tensor_parallel_size) == 1:
        return load_share(outline, placement, ALONE, outline.device)
    check_ranks(outline.config, size)
    if outline.checkpoint:
        with checkpoint_failures(outline.name):
            outline.checkpoint.weight_files()  # fetched once, for all
    release_memory()
    group = RankGroup(rank_devices(outline.device, size))
    with group.together("load", replace(outline, tokenizer=None), placement):
        return load_share(outline, placement, group, outline.device)


def load_share(outline: Outline, placement: Placement, ranks: Ranks, device: torch.device) -> Model:
    kernels = choose_kernels(placement.backend, device)
    release_memory()
    with device_failures(), checkpoint_failures(outline.name):
        return Model.load(replace(outline, device=device), kernels, placement.quantization, ranks)
