"""An adapter's files and settings. No tensor is read here."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from ..checkpoint import ADAPTER_CONFIG_FILE, Checkpoint, name_and_revision
from ..errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_CONFIG_FILE, "adapter_model.safetensors"
BASE_MODEL = 0  # in place of an adapter's number
# With any of these set, a layer no longer gives Wx + scale * BAx.
REFUSED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# The others, such as PiSSA, change the base weights too.
PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "mica", "nora", "orthogonal")

Rank = Annotated[int, msgspec.Meta(ge=1)]


class Scaling(msgspec.Struct, frozen=True):
    """The entries of adapter_config.json that give each module its rank and scale."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Adapter:
    name: str  # by which rows choose it; empty if it serves those that choose none
    source: str  # as it was given
    pinned_source: str  # an absolute path, or a hub name with its commit
    weights: Path
    scaling: Scaling

    @classmethod
    def read(cls, name: str, source: str) -> Self:
        """source: a folder, or a hub name with an optional @revision"""
        files = Checkpoint(*name_and_revision(source), config_file=CONFIG_FILE)
        config = files.read_json(CONFIG_FILE, required=True)
        _refuse_variants(config)
        try:
            scaling = msgspec.convert(config, Scaling)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{CONFIG_FILE}: {error}") from None
        if not (weights := files.find(WEIGHTS_FILE)):
            raise CheckpointError(
                f"it has no {WEIGHTS_FILE}; pickled weights are never loaded, so save it again "
                "as safetensors"
            )
        pinned = f"{files.name}@{files.commit}" if files.commit else str(weights.parent.resolve())
        return cls(name, source, pinned, weights, scaling)

    @cached_property
    def fingerprint(self) -> str:
        with self.weights.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(msgspec.json.encode(self.scaling))
        return digest.hexdigest()


class Adapters(tuple[Adapter, ...]):
    """A job's. They are numbered from 1."""

    @cached_property
    def numbers(self) -> dict[str, int]:
        """By the name that a row gives, which is empty if it gives none."""
        return {"": BASE_MODEL} | {adapter.name: number for number, adapter in enumerate(self, 1)}

    @property
    def are_all_named(self) -> bool:
        """Whether there are some, and yet a row that chooses none gets the base model."""
        return bool(self) and self.numbers[""] == BASE_MODEL

    @property
    def fingerprints(self) -> dict[str, str]:
        return {adapter.name: adapter.fingerprint for adapter in self}


def _refuse_variants(config: dict[str, Any]) -> None:
    refused = [option for option in REFUSED_OPTIONS if config.get(option)]
    if str(config.get("peft_type") or "LORA").upper() != "LORA":
        refused.append("peft_type")
    if config.get("bias") not in (None, "none"):
        refused.append("bias")
    if str(config.get("init_lora_weights", True)).lower() not in PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    if refused:
        value = json.dumps(config[refused[0]])[:80]
        raise CheckpointError(
            f"{CONFIG_FILE} sets {refused[0]} to {value}, which is not supported; merge the "
            "adapter into the model with PEFT, and pass that with -m"
        )


def _first_match(patterns: dict[str, Any] | None, module: str, usual: float) -> float:
    """A pattern stands for the module's last few names."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return value
        except re.error as error:
            raise CheckpointError(f"{CONFIG_FILE} has a bad pattern {pattern!r}: {error}") from None
    return usual
