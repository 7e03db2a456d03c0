"""Writes new weights into a loaded model, on all of its ranks."""

from os import PathLike
from pathlib import Path

import torch

from ...models.checkpoint import Checkpoint
from ...models.errors import CheckpointError
from ...models.model import Model
from ...models.weights.tensors import NamedTensors, StoredTensors, Tensors
from ...models.weights.update import (
    BroadcastTensors,
    GivenTensors,
    Manifest,
    Pairs,
    checked_manifest,
)
from ..errors import SetupError
from ..worker.devices import await_device, device_failures, release_memory
from .residence import Residence

NewWeights = Pairs | str | PathLike[str]


def check_update(model: Model, given: NewWeights) -> tuple[Manifest, Tensors]:
    """On rank 0 alone, so that a refusal leaves the ranks in step."""
    try:
        tensors = _opened(model, given)
        layers = len(model.config.layers)
        return checked_manifest(tensors, model.decoder.destinations, layers), tensors
    except CheckpointError as error:
        raise SetupError(f"cannot update the weights, and none has changed: {error}") from None


def write_update(residence: Residence, manifest: Manifest, source: Tensors | None = None) -> None:
    """All ranks call this together. source: on rank 0 only"""
    model = residence.model
    ranks, device = model.decoder.ranks, model.device
    if source is None or ranks.size > 1:
        source = BroadcastTensors(manifest, source, ranks, device)
    with device_failures(), torch.inference_mode():
        await_device(device)
        try:
            model.refill(source, manifest, residence.writing)
        except torch.OutOfMemoryError:
            raise SetupError(
                "the GPU ran out of memory with only some of the weights updated; free some of "
                "it and update them again, or lower --gpu-memory-utilization"
            ) from None
        await_device(device)
        if residence.is_asleep:
            release_memory()
        ranks.least(0, device)  # so that another rank's failure is raised by this call


def _opened(model: Model, given: NewWeights) -> NamedTensors:
    if not isinstance(given, str | PathLike):
        return GivenTensors(given, model.names, model.device)
    if not Path(given).expanduser().is_dir():
        raise CheckpointError(f"{given} is not a folder")
    return StoredTensors(Checkpoint(str(Path(given))).weight_files(), model.names, model.device)
